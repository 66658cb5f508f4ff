"""Shapes, boxes and tilings by chance."""

import itertools

import torch

from kubetrain.state.shards import Box, own_shard


def any_shape(chance):
    return tuple(chance.choices(range(6), weights=[1, 4, 4, 4, 4, 4], k=chance.randint(0, 3)))


def any_box(chance, shape):
    spans = [sorted(chance.sample(range(size + 1), 2)) if size else (0, 0) for size in shape]
    return Box(tuple(start for start, _ in spans), tuple(stop - start for start, stop in spans))


def any_tiling(chance, box):
    """Cut again and again, along any dimension."""
    dimensions = [dimension for dimension, size in enumerate(box.sizes) if size > 1]
    if not dimensions or chance.random() < 0.3:
        return [box]
    dimension = chance.choice(dimensions)
    start, size = box.offsets[dimension], box.sizes[dimension]
    cut = start + chance.randrange(1, size)
    halves = box.narrowed(dimension, start, cut), box.narrowed(dimension, cut, start + size)
    return [each for half in halves for each in any_tiling(chance, half)]


def elements(box):
    return list(itertools.product(*(range(start, start + size) for start, size in zip(*box, strict=True))))


def slices(box):
    return tuple(slice(start, start + size) for start, size in zip(*box, strict=True))


def tensors_in(store):
    manifest = store.manifest()
    tensors = {key: torch.empty(each.shape, dtype=each.dtype) for key, each in manifest.tensors.items()}
    store.fill(manifest, {key: own_shard(key, each) for key, each in tensors.items()})
    return tensors
