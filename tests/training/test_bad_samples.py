import pytest
from torch.utils.data import Subset

from tests.support.tasks import Augmented, Line, fit, status_of


class Corrupt(Augmented):
    def __getitem__(self, index):
        if index == 13:
            raise ValueError("not a JPEG")
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("data", "workers", "index"),
    [(Corrupt(20), 0, 13), (Corrupt(20), 1, 13), (Subset(Corrupt(20), range(2, 20)), 0, 11)],
)
def test_status_names_the_index_of_a_sample_that_always_raises(tmp_path, data, workers, index):
    class Task(Line):
        def train_data(self):
            return data

    with pytest.raises(ValueError, match="not a JPEG"):
        fit(Task, output=tmp_path, loader_workers=workers)
    message = status_of(tmp_path)["message"]
    assert message.startswith(f"loading sample {index} of train_data(): ValueError"), message
