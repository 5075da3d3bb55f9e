"""Small checkpoints with random weights, written in PyTorch's formats without PyTorch."""

import io
import json
import pickle
import re
import struct
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

TEXT_WIDTH = 16
_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "int64": "LongStorage"}
_MODULES = {}


def foreign(module, name):
    """A class that pickles as `module.name`, which need not exist."""
    for end in range(1, module.count(".") + 2):
        path = ".".join(module.split(".")[:end])
        _MODULES.setdefault(path, types.ModuleType(path))
    return vars(_MODULES[module]).setdefault(name, type(name, (), {"__module__": module}))


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.reduced = (function, arguments)

    def __reduce__(self):
        return self.reduced


class _Pickler(pickle.Pickler):
    def __init__(self, file, storages):
        super().__init__(file, protocol=2)
        self.storages = storages

    def reducer_override(self, value):
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # One element in front, and the axes stored in reverse, as a view may have them.
        stored = np.concatenate([np.zeros(1, value.dtype), value.ravel("F")])
        strides = tuple(int(np.prod(value.shape[:axis])) for axis in range(value.ndim))
        arguments = (types.SimpleNamespace(stored=stored), 1, value.shape, strides, False, OrderedDict())
        return foreign("torch._utils", "_rebuild_tensor_v2"), arguments

    def persistent_id(self, value):
        if not isinstance(value, types.SimpleNamespace):
            return None
        key = str(len(self.storages))
        self.storages[key] = value.stored
        return (
            "storage",
            foreign("torch", _STORAGES[value.stored.dtype.name]),
            key,
            "cuda:0",
            value.stored.size,
        )


def torch_save(content, path, legacy=False):
    foreign("torch._utils", "_rebuild_tensor_v2")
    storages, body = {}, io.BytesIO()
    with mock.patch.dict(sys.modules, _MODULES):
        _Pickler(body, storages).dump(content)
    if legacy:
        header = b"".join(pickle.dumps(x, 2) for x in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
        data = b"".join(struct.pack("<Q", x.size) + x.tobytes() for x in storages.values())
        path.write_bytes(header + body.getvalue() + pickle.dumps(list(storages), 2) + data)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", body.getvalue())
            for key, stored in storages.items():
                archive.writestr(f"archive/data/{key}", stored.tobytes())
    return path


def official_names(state):
    """Ultralytics' state dict under the official repository's names."""
    starts = {0: "backbone.image_model.stem", 9: "backbone.image_model.stage4.2"}
    starts |= {n: f"backbone.image_model.stage{(n + 1) // 2}.{1 - n % 2}" for n in range(1, 9)}
    starts |= {12: "neck.top_down_layers.0", 15: "neck.top_down_layers.1", 22: "bbox_head.head_module"}
    starts |= {16: "neck.downsample_layers.0", 19: "neck.downsample_layers.1"}
    starts |= {18: "neck.bottom_up_layers.0", 21: "neck.bottom_up_layers.1"}
    in_head = {"^cv2": "reg_preds", "^cv3": "cls_preds", "^cv4": "cls_contrasts"}
    in_block = {"^cv1": "main_conv", "^cv2": "final_conv", r"^m\.": "blocks.", "cv": "conv"}
    in_block |= {"attn": "attn_block", r"\.gl": ".guide_fc", "proj_conv": "project_conv"}
    renamed = OrderedDict()
    for name, value in state.items():
        if name.startswith("model.") and ".dfl." not in name:
            _, layer, rest = name.split(".", 2)
            for old, new in {"22": in_head, "9": {"cv": "conv"}}.get(layer, in_block).items():
                rest = re.sub(old, new, rest)
            is_scalar = re.fullmatch(r"cls_contrasts\.\d\.bias", rest)
            renamed[f"{starts[int(layer)]}.{rest}"] = value.reshape(()) if is_scalar else value
    return renamed


class _Random(dict):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def noise(self, name, *shape, mean=0.0):
        spread = 1.5 / np.sqrt(np.prod(shape[1:])) if len(shape) > 1 else 0.1
        self[name] = np.asarray(self.random.normal(mean, spread, shape), np.float32)

    def dense(self, name, *shape):
        self.noise(f"{name}.weight", *shape)
        self.noise(f"{name}.bias", shape[0])

    def norm(self, name, width, running=False):
        self.noise(f"{name}.weight", width, mean=1)
        self.noise(f"{name}.bias", width)
        if running:
            self.noise(f"{name}.running_mean", width)
            self.noise(f"{name}.running_var", width, mean=1)
            self[f"{name}.num_batches_tracked"] = np.array(7)

    def unit(self, name, inputs, outputs, kernel=3):
        self.noise(f"{name}.conv.weight", outputs, inputs, kernel, kernel)
        self.norm(f"{name}.bn", outputs, running=True)


def world_state(width=8):
    """A YOLO-World v2 of one width throughout, under Ultralytics' names."""
    state, half = _Random(), width // 2
    for layer in (0, 1, 3, 5, 7, 16, 19):
        state.unit(f"model.{layer}", width if layer else 3, width)
    for layer in (2, 4, 6, 8, 12, 15, 18, 21):
        name, attends = f"model.{layer}", layer > 9
        state.unit(f"{name}.cv1", 2 * width if attends else width, width, 1)
        state.unit(f"{name}.cv2", (4 if attends else 3) * half, width, 1)
        state.unit(f"{name}.m.0.cv1", half, half)
        state.unit(f"{name}.m.0.cv2", half, half)
        if attends:
            state.dense(f"{name}.attn.gl", half, TEXT_WIDTH)
            state.noise(f"{name}.attn.bias", 2)
            state.unit(f"{name}.attn.proj_conv", half, half)
    state.unit("model.9.cv1", width, half, 1)
    state.unit("model.9.cv2", 4 * half, width, 1)
    for level in range(3):
        for branch, outputs in (("cv2", 64), ("cv3", TEXT_WIDTH)):
            state.unit(f"model.22.{branch}.{level}.0", width, width)
            state.unit(f"model.22.{branch}.{level}.1", width, width)
            state.dense(f"model.22.{branch}.{level}.2", outputs, width, 1, 1)
        state.norm(f"model.22.cv4.{level}.norm", TEXT_WIDTH, running=True)
        state.noise(f"model.22.cv4.{level}.logit_scale")
        state.noise(f"model.22.cv4.{level}.bias", 1, mean=-3)
    return dict(state)


def write_tokenizer(folder):
    """CLIP's two files, with one token per letter. Returns the size of the vocabulary."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return len(tokens)


def _transformer(state, name, width):
    for part in ("q_proj", "k_proj", "v_proj", "out_proj"):
        state.dense(f"{name}.encoder.layers.0.self_attn.{part}", width, width)
    state.dense(f"{name}.encoder.layers.0.mlp.fc1", 2 * width, width)
    state.dense(f"{name}.encoder.layers.0.mlp.fc2", width, 2 * width)
    state.norm(f"{name}.encoder.layers.0.layer_norm1", width)
    state.norm(f"{name}.encoder.layers.0.layer_norm2", width)


def tower_state(prefix, tokens):
    state, name = _Random(), f"{prefix}text_model"
    state.noise(f"{name}.embeddings.token_embedding.weight", tokens, TEXT_WIDTH)
    state.noise(f"{name}.embeddings.position_embedding.weight", 24, TEXT_WIDTH)
    _transformer(state, name, TEXT_WIDTH)
    state.norm(f"{name}.final_layer_norm", TEXT_WIDTH)
    state.noise(f"{prefix}text_projection.weight", TEXT_WIDTH, TEXT_WIDTH)
    return dict(state)


def write_owl(folder, width=24):
    """A one-layer OWL-ViT for 128 x 128 pixels, as transformers saves it."""
    from safetensors.numpy import save_file

    state, name, tokens = _Random(), "owlvit.vision_model", write_tokenizer(folder)
    state.noise(f"{name}.embeddings.class_embedding", width)
    state.noise(f"{name}.embeddings.patch_embedding.weight", width, 3, 16, 16)
    state.noise(f"{name}.embeddings.position_embedding.weight", 65, width)
    _transformer(state, name, width)
    for norm in (f"{name}.pre_layernorm", f"{name}.post_layernorm", "layer_norm"):
        state.norm(norm, width)
    for layer, outputs in {"dense0": width, "dense1": width, "dense2": 4}.items():
        state.dense(f"box_head.{layer}", outputs, width)
    for layer, outputs in {"dense0": TEXT_WIDTH, "logit_shift": 1, "logit_scale": 1}.items():
        state.dense(f"class_head.{layer}", outputs, width)
    save_file(state | tower_state("owlvit.", tokens), folder / "model.safetensors", {"format": "pt"})

    def tower(size, **own):
        shape = {"hidden_size": size, "intermediate_size": 2 * size}
        return shape | own | {"num_hidden_layers": 1, "num_attention_heads": 2}

    config = {
        "model_type": "owlvit",
        "projection_dim": TEXT_WIDTH,
        "vision_config": tower(width, image_size=128, patch_size=16),
        "text_config": tower(TEXT_WIDTH, vocab_size=tokens, max_position_embeddings=24),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pickled_world(state, names, embeddings):
    """As Ultralytics saves a model: a tree of modules, in FP16."""

    def module(kind):
        made = foreign("ultralytics.nn.tasks", kind)()
        made._parameters, made._modules = OrderedDict(), OrderedDict()
        return made

    model = module("WorldModel")
    model.names, model.txt_feats = dict(enumerate(names)), embeddings[None]
    for name, value in state.items():
        *path, last = name.split(".")
        owner = model
        for part in path:
            owner = owner._modules.setdefault(part, module("Module"))
        owner._parameters[last] = value.astype(np.float16)
    return {"model": model, "ema": None, "train_args": {"imgsz": 96}}


for _storage in _STORAGES.values():
    foreign("torch", _storage)
