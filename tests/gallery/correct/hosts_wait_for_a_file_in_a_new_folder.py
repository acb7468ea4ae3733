import time
from pathlib import Path

from prelude import rank

path = Path("run/vocabulary.txt")
if rank == 0:
    path.parent.mkdir()
    path.with_suffix(".tmp").write_text("a b c")
    path.with_suffix(".tmp").replace(path)
while not path.exists():
    time.sleep(0.05)
words = path.read_text().split()
