"""The floor for `ingest`: read a folder's text column with pyarrow and write it as zstd parquet."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq


def main(folder: Path, output: Path) -> None:
    with pq.ParquetWriter(output, pa.schema([("text", pa.string())]), compression="zstd") as writer:
        for path in sorted(folder.iterdir()):
            if path.suffix == ".parquet":
                table = pq.ParquetFile(path).read(["text"])
            else:
                table = pyarrow.json.read_json(path, pyarrow.json.ReadOptions(block_size=8 << 20))
            writer.write_table(table.select(["text"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
