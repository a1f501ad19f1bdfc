"""Reads a Parquet file and a dataset in the Hub's layout through Galley, with no network.

Each image's build runs this, since versions that resolve together can still fail at import.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

ROWS = [{"prompt": f"What is {n} + {n}?", "answer": 2 * n, "tags": ["sum"]} for n in range(300)]
CARD = """---
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
---
"""


def main(scratch: Path) -> None:
    # The libraries read these when they are imported.
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(scratch / "cache"))
    import pyarrow
    from pyarrow import parquet

    from galley.data.hub import hub_rows
    from galley.data.sources import open_rows
    from galley.recipe.hub_names import HubDataset

    repository = scratch / "sums"
    shard = repository / "main/train-00000-of-00001.parquet"
    shard.parent.mkdir(parents=True)
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), shard)
    (repository / "README.md").write_text(CARD)

    # `datasets` takes a folder in a repository's place. Given a commit, Galley looks none up.
    dataset = HubDataset(str(repository), "main", "train")
    sources = {
        "Parquet": open_rows(str(shard), validation=False),
        "Hub-style": hub_rows(dataset, "0" * 40, validation=False),
    }
    for kind, rows in sources.items():
        if [rows[index] for index in range(len(rows))] != ROWS:
            raise SystemExit(f"The {kind} rows differ from those that were written.")
        print(f"Read {len(rows)} {kind} rows.")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
