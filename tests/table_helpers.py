"""CSV and Parquet data sets on disk."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def write_parquet(path, images, labels=None, class_names=None, label_column="label", **columns):
    """Write the schema of Hugging Face's `Image` and `ClassLabel`. An image may be bytes."""
    contents = [image if isinstance(image, bytes) else encode_png(image) for image in images]
    image_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    columns["img"] = pa.array([{"bytes": content} for content in contents], image_type)
    features = {"img": {"_type": "Image"}}
    if labels is not None:
        columns[label_column] = labels
    if class_names:
        features[label_column] = {"names": class_names, "_type": "ClassLabel"}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=100)
    return path


def write_csv(path, images, **columns):
    """Write each image to a directory beside `path`, which lists their relative paths."""
    names = [f"{path.stem}-files/{index}, é.png" for index in range(len(images))]
    (path.parent / f"{path.stem}-files").mkdir(parents=True)
    for name, image in zip(names, images, strict=True):
        (path.parent / name).write_bytes(encode_png(image))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [["Path", *columns], *zip(names, *columns.values(), strict=True)]
        )
    return path
