"""Writes the input files of `benchmarks.commands` to the working directory. Requires CIFAR-10.

    python -m benchmarks.input_files

The tables are synthetic, because they are used to measure time and not accuracy.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from surefoot.data.cifar10 import CIFAR10
from surefoot.experiment.compose import compose_run_config

IMAGES_PER_CLASS = 30


def draw_orders(row_count: int) -> pd.DataFrame:
    """Draw a table with an id, eight numeric columns, two categorical ones, a date and a label."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(3, 1, (row_count, 8)).round(2)).add_prefix("x")
    table = table.assign(
        order_id=[f"A{number}" for number in range(row_count)],
        shop=rng.choice([f"shop {number}" for number in range(60)], row_count),
        size=rng.choice(["S", "M", "L", ""], row_count),
        day=rng.choice(pd.date_range("2019", "2024").strftime("%d/%m/%Y"), row_count),
    )
    scores = np.log(table.x0 / table.x1) + (table["size"] == "L") + rng.normal(0, 0.5, row_count)
    return table.assign(y=np.where(scores > 0, "kept", "returned"))


def write_tables() -> None:
    orders = draw_orders(1_000_000)
    for row_count in (500, 200_000, 1_000_000):
        orders.head(row_count).to_csv(f"{row_count}.csv", index=False)
    orders.head(50_000).to_excel("50000.xlsx", index=False)

    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(3_000, 1_500)).round(3))
    wide.add_prefix("g").assign(y=wide[0] > wide[1]).to_csv("wide.csv", index=False)


def write_images() -> None:
    examples = CIFAR10(compose_run_config([]).data_dir).prepare_and_setup().read()
    for label, class_name in enumerate(examples.classes):
        directory = Path("photos", class_name)
        directory.mkdir(parents=True)
        for index in np.flatnonzero(examples.targets == label)[:IMAGES_PER_CLASS]:
            pixels = examples.inputs[index].permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(directory / f"{index}.png")


if __name__ == "__main__":
    write_tables()
    write_images()
