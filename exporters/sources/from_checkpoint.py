"""A source from weights and prompts. The graph is written here, so no PyTorch is needed."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.checkpoints.text_tower import TextTower
from edgecal.exporters.sources.families import FAMILIES
from edgecal.exporters.sources.family import Network
from edgecal.exporters.sources.from_graph import read_graph
from edgecal.exporters.sources.layouts import BOXES, CLASS_LOGITS, SCORES, Grid, Layout, standardise
from edgecal.exporters.sources.loading import export_with_ultralytics
from edgecal.exporters.sources.source import OpenVocabulary, Prompts, Source
from edgecal.exporters.sources.vocabulary import read_embeddings
from edgecal.runtime.common.files import PathLike
from edgecal.runtime.errors import EdgecalError
from edgecal.runtime.formats.identity import Identity, Preprocessing
from edgecal.runtime.formats.spec import TEXT
from edgecal.runtime.formats.vocabulary import read_classes, with_padding


def read_checkpoint(name: PathLike, options: GraphOptions) -> Source:
    checkpoint = Checkpoint(name)
    names = None if options.classes is None else read_classes(options.classes)
    found = ((family, family.network(checkpoint)) for family in FAMILIES)
    family, network = next(((family, network) for family, network in found if network), (None, None))
    if not checkpoint.is_folder and checkpoint.ultralytics.layers:
        names = names or checkpoint.ultralytics.names
        names = with_padding(names) if names and options.add_padding else names
        as_stored = _keeps_its_prompts(checkpoint, names, options)
        # Calibrators are bound to the weights as the exporter arranged them, so Ultralytics' comes first.
        if network is None or (as_stored and find_spec("ultralytics")):
            new = None if names == checkpoint.ultralytics.names else names
            return read_graph(
                export_with_ultralytics(checkpoint.path, new, options), checkpoint.name, options
            )
    if family is None or network is None:
        kind = (
            f" (its model_type is {checkpoint.config.model_type!r})" if checkpoint.config.model_type else ""
        )
        raise EdgecalError(
            f"{checkpoint.name} is not a checkpoint of YOLO-World v2, OWL-ViT or an Ultralytics model{kind}. "
            "Export it to ONNX with the code that trained it, and give edgecal that file."
        )
    if names is None:
        raise EdgecalError(
            f"{checkpoint.name} detects whatever you name. Say what with --classes: 'person,hard hat', "
            "a file of names, or 'coco'."
        )
    prompts = _prompts(checkpoint, network, names, options)
    prompts.require_width(network.text_width, checkpoint.name)
    size = options.input_size or network.input_size
    layout_for = partial(_layout, network, family.preprocessing, size)
    text = OpenVocabulary(layout_for, prompts, network.weights.digest(), network.prompts_interact)
    try:
        layout = text.fixed(prompts.embeddings)
    except EdgecalError:
        raise
    except Exception as error:  # NumPy's and ONNX Runtime's errors share no other base class.
        raise EdgecalError(
            f"The tensors in {checkpoint.name} do not fit together as those of {network.name}: {error}"
        ) from error
    weights = prompts.bind(text.weights)
    identity = Identity(
        weights, prompts.names, size, family.preprocessing, options.budget(), template=prompts.template
    )
    return Source(layout, identity, text)


def _keeps_its_prompts(checkpoint: Checkpoint, names: tuple[str, ...] | None, options: GraphOptions) -> bool:
    wants_encoder = options.max_prompts or options.template or options.text_model or options.text_embeddings
    return not checkpoint.is_folder and names == checkpoint.ultralytics.names and not wants_encoder


def _prompts(
    checkpoint: Checkpoint, network: Network, names: tuple[str, ...], options: GraphOptions
) -> Prompts:
    pads = options.add_padding or (network.wants_padding and not options.no_padding)
    if options.text_embeddings is not None:
        # Without an encoder there is no padding prompt, unless the file has a row for it.
        has_row = len(read_embeddings(options.text_embeddings)) > len(names)
        names = with_padding(names) if options.add_padding or (pads and has_row) else names
        given = Prompts.from_file(names, options.text_embeddings, options.template)
        lengths = np.linalg.norm(given.embeddings, axis=1, keepdims=True)
        # These networks were trained on embeddings of length 1.
        return replace(given, embeddings=given.embeddings / np.maximum(lengths, 1e-12))
    if _keeps_its_prompts(checkpoint, names, options) and (stored := checkpoint.ultralytics.embeddings):
        rows = stored().astype(np.float32)
        if rows.shape[:2] == (1, len(names)):
            return Prompts(names, rows[0])
    tower = TextTower.find(checkpoint, options.text_model)
    return Prompts.encoded(
        with_padding(names) if pads else names, options.template or network.template, tower
    )


def _layout(network: Network, preprocessing: Preprocessing, size: tuple[int, int], prompts: int) -> Layout:
    graph = Builder("network")
    image, text = (
        graph.input("network/image", (1, 3, *size)),
        graph.input(TEXT, (prompts, network.text_width)),
    )
    logits, boxes = network.write(image, text, size)
    grid = Grid(size, network.strides)
    anchors = grid.count
    graph.output(CLASS_LOGITS, logits, (anchors, prompts))
    graph.output(SCORES, graph.value(CLASS_LOGITS).op("Sigmoid"), (anchors, prompts))
    graph.output(BOXES, boxes, (anchors, 4))
    model = standardise(graph.model(), preprocessing)
    return Layout(
        network.name,
        model,
        grid if network.has_grid else None,
        anchors,
        prompts,
        preprocessing,
        has_logits=True,
    )
