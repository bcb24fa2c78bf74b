"""Plot `mxfp4-moe bench layer --json` results: python docs/plot_layer.py OUT.svg RESULTS.json..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(output: str, *inputs: str) -> None:
    documents = [json.loads(Path(name).read_bytes()) for name in inputs]
    rows = [row for document in documents for row in document["results"] if row["us"]]
    rows.sort(key=lambda row: row["tokens"])
    shapes = list(dict.fromkeys(row["shape"] for row in rows))

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(
        1, len(shapes), figsize=(10, 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for shape, panel in zip(shapes, axes[0], strict=True):
        for backend in dict.fromkeys(row["backend"] for row in rows):
            own = [row for row in rows if (row["shape"], row["backend"]) == (shape, backend)]
            shares = [100 * row["floor_share"] for row in own]
            panel.semilogx([row["tokens"] for row in own], shares, marker="o", label=backend)
        panel.set(title=shape, xlabel="tokens", ylim=(0, 110))
        panel.grid(alpha=0.3)
    axes[0, 0].set_ylabel("floor / time, % (higher is faster)")
    axes[0, -1].legend(loc="lower left")
    figure.suptitle(f"One MoE layer on an {documents[0]['gpu']['name']}")
    figure.savefig(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
