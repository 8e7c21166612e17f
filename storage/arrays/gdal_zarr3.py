"""Reads GDAL's dialect of Zarr 3, which zarr-python refuses."""

from typing import Any

from tilewright.core.base64_float import encode_base64_float

_ONLY_COMPRESSORS: tuple[list[str], ...] = ([], ["gzip"], ["blosc"], ["zstd"])


def conforming(document: dict[str, Any]) -> dict[str, Any]:
    """The content of a zarr.json, with what GDAL leaves out of an array's. Valid content is returned as it is.

    GDAL writes a null fill value for integers with no no-data value. Version 3.10 also leaves out the codec `bytes`.
    """
    if document.get("node_type") != "array" or "fill_value" not in document:
        return document
    fill, codecs, attributes = document["fill_value"], document.get("codecs", []), document.get("attributes", {})
    if not (isinstance(codecs, list) and isinstance(attributes, dict)):
        return document
    data_type = str(document.get("data_type"))
    if fill is None and data_type.startswith(("int", "uint")):
        document = document | {"fill_value": 0}
    if [codec.get("name") if isinstance(codec, dict) else codec for codec in codecs] in _ONLY_COMPRESSORS:
        document = document | {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, *codecs]}
        if isinstance(fill, int | float):  # Only GDAL reads such an array, and takes its fill value for no-data.
            stated = encode_base64_float(fill) if data_type.startswith("float") else fill
            document["attributes"] = {"_FillValue": stated} | attributes
    return document
