"""The demo's detector: a small pyramid with text attention and a contrastive head. Needs PyTorch."""

import torch
from torch import Tensor, nn

INPUT_SIZE = 256
STRIDES = (8, 16, 32)
BOX_BINS = 16
EMBEDDING = 32


def unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Stage(nn.Module):
    """Halves the resolution, then refines half of the channels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Sequential(unit(inputs, outputs, stride=2), unit(outputs, outputs, 1))
        self.refine = nn.Sequential(unit(outputs // 2, outputs // 2), unit(outputs // 2, outputs // 2))
        self.mix = unit(outputs * 3 // 2, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        kept, worked = self.down(x).chunk(2, 1)
        return self.mix(torch.cat([kept, worked, worked + self.refine(worked)], 1))


class TextGate(nn.Module):
    """Merges two levels, and scales each pixel by its best match with any class embedding."""

    heads = 2

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.merge = unit(inputs, outputs, 1)
        self.project = unit(outputs, outputs)
        self.guide = nn.Linear(EMBEDDING, outputs)

    def forward(self, coarse: Tensor, fine: Tensor, text: Tensor) -> Tensor:
        x = self.merge(torch.cat([nn.functional.interpolate(coarse, scale_factor=2), fine], 1))
        batch, channels, height, width = x.shape
        by_head = (batch, self.heads, channels // self.heads, height, width)
        guide = self.guide(text).view(len(text), self.heads, -1)
        match = torch.einsum("bmchw,nmc->bmhwn", x.view(by_head), guide).amax(-1)
        gate = (match / (channels // self.heads) ** 0.5).sigmoid()
        return (self.project(x).view(by_head) * gate.unsqueeze(2)).view(x.shape)


class Level(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.box = nn.Sequential(unit(inputs, 32), unit(32, 32), nn.Conv2d(32, 4 * BOX_BINS, 1))
        self.embed = nn.Sequential(unit(inputs, 32), unit(32, 32), nn.Conv2d(32, EMBEDDING, 1))
        self.norm = nn.BatchNorm2d(EMBEDDING)
        self.log_scale = nn.Parameter(torch.tensor(0.0))
        self.bias = nn.Parameter(torch.tensor(-5.0))

    def forward(self, x: Tensor, text: Tensor) -> Tensor:
        similarity = torch.einsum("bchw,kc->bkhw", self.norm(self.embed(x)), text)
        return torch.cat([self.box(x), similarity * self.log_scale.exp() + self.bias], 1).flatten(2)


class DemoDetector(nn.Module):
    """The class embeddings are learnt, since the demo has no text encoder."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.text = nn.Parameter(torch.randn(classes, EMBEDDING))
        self.fine = nn.Sequential(unit(3, 16, stride=2), unit(16, 16, stride=2), Stage(16, 32))
        self.middle, self.coarse = Stage(32, 64), Stage(64, 64)
        self.to_middle, self.to_fine = TextGate(128, 64), TextGate(96, 32)
        self.levels = nn.ModuleList(Level(width) for width in (32, 64, 64))
        cells = [(x, y, s) for s in STRIDES for y in range(INPUT_SIZE // s) for x in range(INPUT_SIZE // s)]
        grid = torch.tensor(cells, dtype=torch.float32).T
        self.strides, self.centres = grid[2], (grid[:2] + 0.5) * grid[2]

    def raw(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Side logits (batch, 4, bins, anchors), xyxy boxes (batch, 4, anchors) and class logits."""
        text = nn.functional.normalize(self.text, dim=1)
        fine = self.fine(images)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.to_middle(coarse, middle, text)
        maps = (self.to_fine(middle, fine, text), middle, coarse)
        joined = torch.cat([level(x, text) for level, x in zip(self.levels, maps, strict=True)], 2)
        sides, logits = joined.split([4 * BOX_BINS, len(text)], 1)
        sides = sides.unflatten(1, (4, BOX_BINS))
        reach = (sides.softmax(2) * torch.arange(float(BOX_BINS))[:, None]).sum(2) * self.strides
        return sides, torch.cat([self.centres - reach[:, :2], self.centres + reach[:, 2:]], 1), logits

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 4 + classes, anchors): centre, size and scores, the layout of YOLO-World's exports."""
        _, xyxy, logits = self.raw(images)
        low, high = xyxy[:, :2], xyxy[:, 2:]
        return torch.cat([(low + high) / 2, high - low, logits.sigmoid()], 1)
