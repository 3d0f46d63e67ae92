import platform
import subprocess
import sys

import pytest

FAULTS_OF_A_SECOND_ROUND = """
import resource, sys
from opsarena.cli.process import tune_memory

if sys.argv[1:]:
    tune_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [bytearray(2**20) for _ in range(100)]
    del blocks
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_freed_memory_is_used_again_without_page_faults():
    usual, tuned = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS_OF_A_SECOND_ROUND, *words]))
        for words in ([], ["tuned"])
    )
    assert tuned < usual / 10
