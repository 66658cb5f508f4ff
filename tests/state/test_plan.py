"""`plan_restore`, by tables and by chance. The oracle counts elements, and knows nothing of boxes."""

import itertools
import math
import random

import pytest
import torch

from kubetrain.state.manifest import Tiling
from kubetrain.state.plan import Holding, Mark, plan_restore
from kubetrain.state.shards import Box
from tests.support.boxes import any_box, any_shape, any_tiling, elements

WHOLE = Box((0, 0), (4, 4))
TOP, BOTTOM = Box((0, 0), (2, 4)), Box((2, 0), (2, 4))
LEFT, RIGHT = Box((0, 0), (4, 2)), Box((0, 2), (4, 2))


def holding(mark, *boxes, dtype=torch.float32, shape=(4, 4), **others):
    tilings = {"w": boxes, **others}
    return Holding(
        mark, {key: Tiling(dtype, shape, tuple(("f", box) for box in each)) for key, each in tilings.items()}
    )


OLD, NEW = Mark(5), Mark(7, 3)


@pytest.mark.parametrize(
    ("holdings", "expected"),
    [
        pytest.param([], None, id="nothing"),
        pytest.param([holding(NEW, TOP)], None, id="half"),
        pytest.param([holding(OLD, WHOLE), holding(NEW, WHOLE)], NEW, id="the newer, though it is further"),
        pytest.param([holding(NEW, TOP), holding(NEW, BOTTOM), holding(OLD, WHOLE)], NEW, id="two halves"),
        pytest.param([holding(NEW, TOP), holding(OLD, WHOLE)], OLD, id="a lost half"),
        pytest.param([holding(NEW, TOP), holding(OLD, BOTTOM)], None, id="halves of two iterations"),
        pytest.param([holding(NEW, TOP), holding(Mark(7, 4), BOTTOM)], None, id="halves at two extensions"),
        pytest.param([holding(NEW, TOP), holding(Mark(7, 3, 1), BOTTOM)], None, id="halves with two digests"),
        pytest.param([holding(NEW, TOP), holding(NEW, LEFT)], None, id="enough elements, but some twice"),
        pytest.param([holding(NEW, TOP), holding(NEW, BOTTOM, dtype=torch.int32)], None, id="another type"),
        pytest.param([holding(NEW, TOP), holding(NEW, BOTTOM, shape=(5, 4))], None, id="another shape"),
        pytest.param([holding(NEW, WHOLE, v=[LEFT]), holding(OLD, WHOLE)], OLD, id="a gap in what is not wanted"),
        pytest.param([holding(NEW, WHOLE, v=[]), holding(NEW, v=[WHOLE])], NEW, id="a key that one store has"),
        pytest.param([holding(NEW, WHOLE), holding(Mark(7), WHOLE)], Mark(7), id="a checkpoint wins a tie"),
        pytest.param([holding(NEW, WHOLE), holding(Mark(7, 4), WHOLE)], Mark(7, 4), id="more extensions done"),
    ],
)
def test_the_newest_mark_that_is_whole_is_chosen(holdings, expected):
    plan = plan_restore(holdings, {"w": TOP})
    assert (plan and plan.mark) == expected


@pytest.mark.parametrize(
    ("stores", "wanted", "expected"),
    [
        ([[TOP, BOTTOM]], BOTTOM, [(0, BOTTOM, BOTTOM)]),
        ([[WHOLE], [TOP]], TOP, [(0, WHOLE, TOP)]),
        ([[TOP], [WHOLE]], WHOLE, [(0, TOP, TOP), (1, WHOLE, BOTTOM)]),
        ([[LEFT, RIGHT]], TOP, [(0, LEFT, Box((0, 0), (2, 2))), (0, RIGHT, Box((0, 2), (2, 2)))]),
        ([[WHOLE]], Box((4, 0), (0, 4)), []),
    ],
    ids=["only its own", "the nearest", "the rest from further away", "rows from columns", "an empty shard"],
)
def test_each_part_comes_from_the_nearest_store_that_has_it(stores, wanted, expected):
    plan = plan_restore([holding(NEW, *boxes) for boxes in stores], {"w": wanted})
    assert [(read.holding, read.stored, read.part) for read in plan.reads["w"]] == expected


def test_any_tiling_is_read_from_any_others_with_any_stores_missing():
    outcomes = []
    for chance in map(random.Random, range(600)):
        shapes = {key: any_shape(chance) for key in "ab"}
        holdings = []
        for mark in chance.choices([OLD, NEW], k=chance.randint(1, 3)):  # A copy of the state, spread over stores.
            stores = [{key: [] for key in shapes} for _ in range(chance.randint(1, 3))]
            for key, shape in shapes.items():
                for box in any_tiling(chance, Box.of_whole(shape)):
                    chance.choice(stores)[key].append(("f", box))
            holdings += [
                Holding(mark, {key: Tiling(torch.float32, shapes[key], tuple(boxes)) for key, boxes in each.items()})
                for each in stores
                if chance.random() < 0.7
            ]
        chance.shuffle(holdings)
        nearest = {}
        for number, (mark, tensors) in enumerate(holdings):
            for key, tiling in tensors.items():
                for element in itertools.chain(*(elements(box) for _, box in tiling.boxes)):
                    nearest.setdefault((mark, key, element), number)
        count = sum(map(math.prod, shapes.values()))
        whole = [mark for mark, _ in holdings if sum(each[0] == mark for each in nearest) == count]
        wanted = {key: any_box(chance, shape) for key, shape in shapes.items()}

        plan = plan_restore(holdings, wanted)
        outcomes.append(plan and plan.mark)
        assert outcomes[-1] == max(whole, default=None)
        for key, reads in plan.reads.items() if plan else ():
            found = sorted((element, read.holding) for read in reads for element in elements(read.part))
            assert found == [(element, nearest[plan.mark, key, element]) for element in elements(wanted[key])]
            for read in reads:
                assert (read.file, read.stored) in holdings[read.holding].tensors[key].boxes
                assert set() < set(elements(read.part)) <= set(elements(read.stored))
    assert min(map(outcomes.count, (None, OLD, NEW))) > 100


def test_a_run_of_a_flattened_box_is_a_few_boxes_in_its_order():
    for chance in map(random.Random, range(300)):
        box = any_box(chance, any_shape(chance))
        start, stop = sorted(chance.choices(range(box.numel + 1), k=2))
        boxes = list(box.run(start, stop))
        assert [element for each in boxes for element in elements(each)] == elements(box)[start:stop]
        assert len(boxes) <= max(2 * len(box.sizes) - 1, 1)
