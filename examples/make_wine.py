"""Makes wine.onnx and wine.csv, beside this script. Needs scikit-learn, skl2onnx and pandas.

The data is scikit-learn's copy of the UCI Wine data: the chemical analysis of 178 wines from three cultivars.
Credit: S. Aeberhard and M. Forina (1992), UCI Machine Learning Repository, https://doi.org/10.24432/C5PC7J,
licensed CC BY 4.0. The model is fitted to every row of the table, so its answers there say nothing of its accuracy.
"""

from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxloom.tables.columns.stored import StoredColumn, store_columns

HERE = Path(__file__).parent


def main():
    wine = load_wine(as_frame=True)
    table = wine.data.rename(columns=lambda name: name.replace("/", "_"))
    rows = table.to_numpy(np.float32)
    forest = RandomForestClassifier(n_estimators=20, max_depth=4, random_state=0)
    pipeline = make_pipeline(StandardScaler(), forest).fit(rows, wine.target_names[wine.target])

    model = to_onnx(pipeline, rows[:1], name="wine", target_opset={"": 21, "ai.onnx.ml": 3})
    model.doc_string = "A wine's cultivar from 13 measurements. Data: UCI Wine (Aeberhard and Forina), CC BY 4.0."
    store_columns(model, {"X": [StoredColumn(name) for name in table.columns]})
    (HERE / "wine.onnx").write_bytes(model.SerializeToString())
    table.set_axis(table.index + 1).to_csv(HERE / "wine.csv", index_label="id", lineterminator="\n")


if __name__ == "__main__":
    main()
