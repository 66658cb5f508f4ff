import platform
import subprocess
import sys

import pytest

FAULTS = """
import ctypes, resource
from kubetrain.training.heap import heap_kept

libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [ctypes.memset(libc.malloc(2**20), 1, 2**20) for _ in range(100)]
    for block in reversed(blocks):
        libc.free(block)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with heap_kept():
    first, again = faults(), faults()
print(first, again, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("variables", "is_kept"), [({}, True), ({"MALLOC_TOP_PAD_": "0"}, False)])
def test_freed_memory_is_kept_during_a_fit_unless_the_user_has_tuned_that(variables, is_kept):
    first, again, afterwards = map(int, subprocess.check_output([sys.executable, "-c", FAULTS], env=variables).split())
    assert (again < first / 10, afterwards > first / 2) == (is_kept, True)
