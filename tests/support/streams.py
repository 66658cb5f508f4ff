import torch
from torch.utils.data import IterableDataset

import kubetrain as kt
from tests.support.tasks import Line, points


class Files(kt.ShardedStream):
    """Shards of unequal length, one of them empty, whose samples get random noise as they are read."""

    shards = 4

    def __init__(self):
        self.points, self.reads = points(20), 0

    def read(self, shard, cursor):
        indices = [range(11), range(0), range(11, 13), range(13, 20)][shard]
        for line in range(cursor or 0, len(indices)):
            self.reads += 1
            inputs, target, number = self.points[indices[line]]
            yield (inputs + 0.1 * torch.randn(4), target, number), line + 1


class Opaque(IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return iter(self.files)


class Streaming(Line):
    def __init__(self, kind: str = "sharded"):
        super().__init__()
        self.kind, self.stream = kind, Files()

    def train_data(self):
        return self.stream if self.kind == "sharded" else Opaque(self.stream)
