import subprocess
import sys

from rlcore.runtime import garbage

# It has a process of its own, because the test session has frozen its objects.
PROGRAM = """
import gc, runpy, sys

gc.freeze()  # Python 3.12 also starts with a few frozen objects.
frozen = runpy.run_path(sys.argv[1])["frozen"]
rows = [[] for _ in range(50_000)]

def is_searched():
    return any(each is rows for each in gc.get_objects())

with frozen():
    print(is_searched())
print(is_searched())

gc.freeze()
with frozen():
    pass
print(is_searched())
"""


def test_objects_are_frozen_within_the_block_and_a_programs_own_freeze_is_kept():
    done = subprocess.run([sys.executable, "-c", PROGRAM, garbage.__file__], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["False", "True", "False"]
