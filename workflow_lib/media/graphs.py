"""Builds graphs from lists or SMILES, and stores them as an `.npz` file of node features and edges."""

import io
import pickle
import zipfile
from typing import Any, NamedTuple

import numpy as np

from workflow_lib.core import limits
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.arrays import decode_array, encode_array, to_float32_array


class Graph(NamedTuple):
    """A directed graph, with PyTorch Geometric's field names."""

    x: Array
    """The node features, as float32 of the shape (nodes, features)."""
    edge_index: Array
    """The source and target node of each edge, as int64 of the shape (2, edges)."""


def build_graph(nodes: Any, edges: Any, prefer_pairs: bool = False) -> Graph:
    """Checks node features and edges, and returns them as a `Graph`. Raises `InvalidMediaError` if they are invalid.

    `edges` is a list of pairs, or two rows of sources and targets. A 2 x 2 array is read as pairs if `prefer_pairs`,
    and else as rows. With `prefer_pairs` a 2 x 3 array is refused, since it could be two pairs with weights.
    """
    x = to_float32_array(nodes, max_ndim=2)
    if edges is None:
        raise InvalidMediaError("has no `edges` or `edge_index`, which for a graph without any is []")
    is_empty = not edges.size if isinstance(edges, np.ndarray) else edges in ("", "[]", [], [[], []])
    ends = np.empty((2, 0)) if is_empty else to_float32_array(edges, max_ndim=2)
    if prefer_pairs and ends.shape == (2, 3):
        hint = "Give pairs without weights, or two rows of sources and targets in `edge_index`"
        raise InvalidMediaError(f"has edges of the shape (2, 3), which could be two pairs with weights. {hint}")
    if ends.ndim != 2 or 2 not in ends.shape:
        raise InvalidMediaError(f"has edges of the shape {ends.shape}, which are not pairs of node numbers")
    ends = ends.T if len(ends) != 2 or (prefer_pairs and ends.shape[1] == 2) else ends
    if len(bad := ends[(ends < 0) | (ends >= len(x)) | (ends % 1 != 0)]):
        raise InvalidMediaError(f"has an edge at node {bad[0]:g}, but its nodes are 0 to {len(x) - 1}")
    return Graph(x.reshape(len(x), -1), np.ascontiguousarray(ends, dtype=np.int64))


def smiles_to_graph(smiles: str) -> Graph:
    """Returns a molecule's graph, with a node for each atom and an edge each way for each bond. Needs RDKit.

    An atom's features are its atomic number, its charge, its number of hydrogens, and whether it is aromatic.
    """
    try:
        from rdkit import Chem, rdBase
    except ImportError:
        raise ShardlineError(f"{missing_extra_message('RDKit, which reads SMILES,', 'chemistry')}.") from None

    with rdBase.BlockLogs():
        # RDKit reads up to the first space, and takes the rest for a name.
        molecule = Chem.MolFromSmiles(smiles.strip()) if len(smiles.split()) == 1 else None
    if molecule is None:
        raise InvalidMediaError(f"is {smiles[:60]!r}, which RDKit cannot read as SMILES")
    atoms = [(a.GetAtomicNum(), a.GetFormalCharge(), a.GetTotalNumHs(), a.GetIsAromatic()) for a in molecule.GetAtoms()]
    bonds = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds()]
    return build_graph(atoms, [edge for bond in bonds for edge in (bond, bond[::-1])], prefer_pairs=True)


def encode_graph(graph: Graph) -> bytes:
    """Returns a graph as the bytes of an `.npz` file. Equal graphs give equal bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in graph._asdict().items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_array(array))  # a bare ZipInfo has a fixed date
    return buffer.getvalue()


def decode_graph(payload: bytes) -> Graph:
    """Decodes an `.npz` or `torch.save` file that holds `x` and `edge_index`. Raises `InvalidMediaError`."""
    try:
        with zipfile.ZipFile(io.BytesIO(payload)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > limits.MAX_MEDIA_BYTES:
                raise InvalidMediaError(f"unpacks to more than {limits.MAX_MEDIA_BYTES:,} bytes")
            if any(name.endswith("/data.pkl") for name in archive.namelist()):
                arrays = _load_tensors(payload)
            else:
                arrays = {name.removesuffix(".npy"): decode_array(archive.read(name)) for name in archive.namelist()}
    except InvalidMediaError:
        raise
    except Exception as error:  # zipfile passes on what its decompressors raise
        raise InvalidMediaError(f"is not a whole .npz or .pt file ({error})") from None
    if missing := [name for name in Graph._fields if name not in arrays]:
        raise InvalidMediaError(f"has no array `{missing[0]}`")
    return build_graph(arrays["x"], arrays["edge_index"])


def _load_tensors(payload: bytes) -> dict[str, Array]:
    """Reads a graph's tensors from a file of `torch.save`, without running any code that the file names."""
    import torch  # importing takes seconds, and only `.pt` graphs need it

    try:
        saved = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
        tensors = {name: saved[name].detach() for name in Graph._fields if name in saved}
    except (pickle.UnpicklingError, TypeError, AttributeError):
        raise InvalidMediaError("is no plain dict of tensors, and other pickled objects are never loaded") from None
    if any(tensor.nbytes > limits.MAX_MEDIA_BYTES for tensor in tensors.values()):  # a stride of 0 repeats a value
        raise InvalidMediaError(f"has a tensor of more than {limits.MAX_MEDIA_BYTES:,} bytes")
    return {name: tensor.numpy() for name, tensor in tensors.items()}
