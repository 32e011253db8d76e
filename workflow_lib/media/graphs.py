"""Graphs, as an `.npz` of node features and edges."""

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
    x: Array
    """float32, a row of features for each node."""
    edge_index: Array
    """int64, (2, edges): from, and to."""


def build_graph(nodes: Any, edges: Any, prefer_pairs: bool = False) -> Graph:
    """`edges` are two rows, or pairs. Where both readings fit, `as_pairs` decides."""
    x = to_float32_array(nodes, max_ndim=2)
    if edges is None:
        raise InvalidMediaError("has no `edges` or `edge_index`, which for a graph without any is []")
    is_empty = not edges.size if isinstance(edges, np.ndarray) else edges in ("", "[]", [], [[], []])
    ends = np.empty((2, 0)) if is_empty else to_float32_array(edges, max_ndim=2)
    if ends.ndim != 2 or 2 not in ends.shape or (prefer_pairs and ends.shape[1] == 3):  # such as pairs with weights
        raise InvalidMediaError(f"has edges of the shape {ends.shape}, which are not pairs of node numbers")
    ends = ends.T if len(ends) != 2 or (prefer_pairs and ends.shape[1] == 2) else ends
    if len(odd := ends[(ends < 0) | (ends >= len(x)) | (ends % 1 != 0)]):
        raise InvalidMediaError(f"has an edge at node {odd[0]:g}, but its nodes are 0 to {len(x) - 1}")
    return Graph(x.reshape(len(x), -1), np.ascontiguousarray(ends, dtype=np.int64))


def smiles_to_graph(smiles: str) -> Graph:
    """An atom's features are its atomic number, charge, hydrogens and whether it is aromatic. Bonds go both ways."""
    try:
        from rdkit import Chem, rdBase
    except ImportError:
        raise ShardlineError(f"{missing_extra_message('RDKit, which reads SMILES,', 'chemistry')}.") from None

    with rdBase.BlockLogs():
        # RDKit reads up to the first space, and takes the rest for a name.
        molecule = Chem.MolFromSmiles(smiles.strip()) if len(smiles.split()) == 1 else None
    if molecule is None:
        raise InvalidMediaError(f"is {smiles[:60]!r}, which RDKit cannot read as SMILES")
    atoms = [
        (atom.GetAtomicNum(), atom.GetFormalCharge(), atom.GetTotalNumHs(), atom.GetIsAromatic())
        for atom in molecule.GetAtoms()
    ]
    bonds = [(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()) for bond in molecule.GetBonds()]
    return build_graph(atoms, [edge for bond in bonds for edge in (bond, bond[::-1])], prefer_pairs=True)


def encode_graph(graph: Graph) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, array in graph._asdict().items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), encode_array(array))  # with no time in it
    return buffer.getvalue()


def decode_graph(payload: bytes) -> Graph:
    """From our `.npz`, or from the same two tensors in a file of `torch.save`."""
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
    if lacking := [name for name in Graph._fields if name not in arrays]:
        raise InvalidMediaError(f"has no array `{lacking[0]}`")
    return build_graph(arrays["x"], arrays["edge_index"])


def _load_tensors(payload: bytes) -> dict[str, Array]:
    """Reads a graph's tensors from a file of `torch.save`, without running any code that the file names."""
    import torch  # which takes seconds, and only `.pt` graphs need it

    try:
        saved = torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
        tensors = {name: saved[name].detach() for name in Graph._fields if name in saved}
    except (pickle.UnpicklingError, TypeError, AttributeError):
        raise InvalidMediaError("is no plain dict of tensors, and other pickled objects are never loaded") from None
    if any(tensor.nbytes > limits.MAX_MEDIA_BYTES for tensor in tensors.values()):  # a stride of 0 repeats a value
        raise InvalidMediaError(f"has a tensor of more than {limits.MAX_MEDIA_BYTES:,} bytes")
    return {name: tensor.numpy() for name, tensor in tensors.items()}
