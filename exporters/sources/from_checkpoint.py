"""A source from weights and prompts. The graph is written here, so no PyTorch is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np

from edgecal.exporters.graph.builder import Builder
from edgecal.exporters.options import GraphOptions
from edgecal.exporters.sources.checkpoints.checkpoint import Checkpoint
from edgecal.exporters.sources.checkpoints.text_tower import TextTower
from edgecal.exporters.sources.families import FAMILIES
from edgecal.exporters.sources.family import Family, Network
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
    with _blaming(checkpoint):
        found = [(family, network) for family in FAMILIES if (network := family.network(checkpoint))]
    if checkpoint.name.endswith(".pt") and checkpoint.ultralytics.layers:
        stored = checkpoint.ultralytics.names
        names = names or stored
        names = with_padding(names) if names and options.add_padding else names
        # Existing calibrators are bound to the weights as Ultralytics' exporter arranges them.
        if not found or (_keeps_its_prompts(checkpoint, names, options) and find_spec("ultralytics")):
            model = export_with_ultralytics(checkpoint.path, None if names == stored else names, options)
            return read_graph(model, checkpoint.name, options)
    if not found:
        kind = checkpoint.config.model_type
        raise EdgecalError(
            f"{checkpoint.name} is not a checkpoint of YOLO-World v2, OWL-ViT or an Ultralytics model"
            f"{f' (its model_type is {kind!r})' if kind else ''}. "
            "Export it to ONNX with the code that trained it, and give edgecal that file."
        )
    if names is None:
        raise EdgecalError(
            f"{checkpoint.name} detects whatever you name. Say what with --classes: 'person,hard hat', "
            "a file of names, or 'coco'."
        )
    with _blaming(checkpoint):
        return _source(checkpoint, *found[0], names, options)


@contextmanager
def _blaming(checkpoint: Checkpoint) -> Iterator[None]:
    """Tensors of the wrong shapes make NumPy and ONNX Runtime raise errors of many kinds."""
    try:
        yield
    except (EdgecalError, MemoryError, OSError):
        raise
    except Exception as error:
        raise EdgecalError(
            f"The tensors in {checkpoint.name} do not fit together ({error}). Download it again, or export "
            "it to ONNX with the code that trained it."
        ) from error


def _source(
    checkpoint: Checkpoint, family: Family, network: Network, names: tuple[str, ...], options: GraphOptions
) -> Source:
    prompts = _prompts(checkpoint, network, names, options)
    prompts.require_width(network.text_width, checkpoint.name)
    size, preprocessing = options.input_size or network.input_size, family.preprocessing
    layout = partial(_layout, network, preprocessing, size)
    text = OpenVocabulary(layout, prompts, network.weights.digest(), network.prompts_interact)
    weights = prompts.bind(text.weights)
    identity = Identity(
        weights, prompts.names, size, preprocessing, options.budget(), template=prompts.template
    )
    return Source(text.fixed(prompts.embeddings), identity, text)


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
