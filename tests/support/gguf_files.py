"""Copies of GGUF files with other tensors or keys, made by the gguf package alone."""

import functools

import gguf

import mtp

IDS = list(range(40, 70))


def behaviour(model, **options):
    result = mtp.generate(mtp.load(model, backend="cpu", dtype="float32", **options), IDS, block_size=3, max_tokens=12)
    return result.token_ids, result.round_drafts


def logits(model, backend="cpu", **options):
    return mtp.load(model, backend=backend, dtype="float32", **options).logits(IDS)


@functools.cache
def contents(path):
    """The keys and the tensors of a file that does not change."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return keys, {tensor.name: tensor.data for tensor in reader.tensors}


def rewrite(source, target, change=dict, architecture=None, keys=(), **options):
    """A copy whose float32 tensors have been through `change`. In `keys`, a leading dot stands for the architecture's
    name, and None removes one."""
    values, tensors = contents(source)
    old = values["general.architecture"]
    writer = gguf.GGUFWriter(target, architecture or old, **options)
    for key, value in (values | {old * key.startswith(".") + key: value for key, value in dict(keys).items()}).items():
        if value is not None and key != "general.architecture":
            is_size = type(value) is int and value >= 0 and not key.startswith("general.sampling")
            kind = gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key.replace(f"{old}.", f"{writer.arch}."), value, kind)
    for name, value in change(dict(tensors)).items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
