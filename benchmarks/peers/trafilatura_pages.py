"""trafilatura with its defaults, less comments, on a pool of processes."""

import json
import sys
from multiprocessing import Pool
from pathlib import Path

import pyarrow.parquet as pq
import trafilatura


def extract(html: bytes) -> str:
    return trafilatura.extract(html, include_comments=False) or ""


def main(folder: Path, output: Path, workers: int) -> None:
    with Pool(workers) as pool, output.open("w") as file:
        for path in sorted(folder.rglob("*.parquet")):
            pages = pq.ParquetFile(path).read(["html"])["html"].to_pylist()
            for line, text in enumerate(pool.imap(extract, pages, 4), 1):
                print(json.dumps({"file": path.name, "line": line, "text": text}), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
