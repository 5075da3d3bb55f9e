"""`encode`: words to a small file, for a device that has no text encoder."""

from collections.abc import Iterable
from pathlib import Path

from edgecal.runtime.common.files import PathLike
from edgecal.runtime.common.outputs import Outputs
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.metadata import read_spec
from edgecal.runtime.formats.text_encoder import encoder_path
from edgecal.runtime.prompts.files import KIND, SUFFIX, Prompts
from edgecal.runtime.prompts.switching import PromptBook


def encode(
    model: PathLike, prompts: Iterable[str] | PathLike, output: PathLike, *, overwrite: bool = False
) -> Prompts:
    """Encode words for a model with live prompts, and save them for `Detector.set_prompts`.

    Args:
        model: An ONNX file that was exported with `max_prompts`, with its text encoder beside it.
        prompts: Names, as a list, as text with commas between, or as a file with one per line.
        output: The .npz file to write.
        overwrite: Whether it may replace a file of another kind.

    Returns:
        The names with their embeddings.

    Raises:
        EdgecalError: The model's prompts are fixed, its encoder is missing, or there are too many names.
    """
    if Path(output).suffix.lower() != SUFFIX:
        raise EdgecalError(f"The name of a prompts file must end in {SUFFIX}; got {output}.")
    file = Outputs([model, encoder_path(model), prompts], overwrite).claim(output, KIND)
    encoded = PromptBook(read_spec(model), model).embed(prompts)
    encoded.save(file)
    return encoded


def render_prompts(prompts: Prompts) -> list[str]:
    return [f"{len(prompts.names)} encoded for 'edgecal detect --prompts FILE': {', '.join(prompts.names)}."]
