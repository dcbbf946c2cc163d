"""The models that owners apply to their held-out rows. A request has tensors, and no code."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch

from fairveil.core.errors import UserError
from fairveil.models.nn.network import LayerName, Network
from fairveil.tasks.io.container import create_corruption_error, read_container, write_container
from fairveil.tasks.multiparty.key_files import PublicKeyBundle

_LAYERS: dict[str, list[LayerName]] = {"encoder": ["linear", "square"], "classifier": ["linear"]}


@dataclass(frozen=True)
class CandidateModels:
    """One trial's quadratic networks, and the threshold on their scores."""

    content: bytes

    @classmethod
    def from_networks(cls, networks: Sequence[Network], threshold: float) -> Self:
        states = [network.state_dict() for network in networks]
        tensors = {name: torch.stack([state[name] for state in states]) for name in states[0]}
        tensors["threshold"] = torch.full([len(states)], threshold, dtype=torch.float64)
        return cls(safetensors.torch.save(tensors))

    @property
    def digest(self) -> str:
        return sha256(self.content).hexdigest()

    @property
    def threshold(self) -> float:
        return float(self._tensors["threshold"][0])

    @cached_property
    def networks(self) -> list[Network]:
        return [
            Network.from_state(
                _LAYERS, {name: stack[index].clone() for name, stack in self._tensors.items()}
            )
            for index in range(len(self._tensors["threshold"]))
        ]

    @cached_property
    def _tensors(self) -> dict[str, torch.Tensor]:
        return safetensors.torch.load(self.content)


class ScoringRequest(NamedTuple):
    candidate_sets: list[CandidateModels]  # distinct, although several trials may share a set
    trial_count: int


def write_scoring_request(path: Path, key_id: str, contents: Sequence[bytes]) -> None:
    """Write the request for trials whose `CandidateModels` have `contents`, which may repeat."""
    header = {"key_id": key_id, "trial_count": len(contents)}
    write_container(path, "scoring-request", header, dict.fromkeys(contents), overwrite=True)


def read_scoring_request(path: Path, public_bundle: PublicKeyBundle) -> ScoringRequest:
    """Read the request at `path`, or raise `UserError` if it is corrupt or for another key."""
    container = read_container(path, "scoring-request", verify=False)
    if container.header.get("key_id") != public_bundle.key_id:
        raise UserError(
            f"{path} comes from a study under another key than {public_bundle.path}. Use the "
            "public key with which you encrypted your rows."
        )
    # A set that was scored twice would count each person twice in one reply.
    contents = dict.fromkeys(part.read() for part in container.parts)
    candidate_sets = list(map(CandidateModels, contents))
    try:
        for candidates in candidate_sets:
            candidates.networks[0](torch.zeros(1, public_bundle.schema.inputs.feature_count))
    except (LookupError, RuntimeError, safetensors.SafetensorError):
        raise create_corruption_error(path) from None
    trial_count = container.header.get("trial_count", len(candidate_sets))  # format 1 has none
    if not (isinstance(trial_count, int) and trial_count > 0):
        raise create_corruption_error(path)
    return ScoringRequest(candidate_sets, trial_count)
