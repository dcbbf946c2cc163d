"""An invitation: the study, where its host is, and the TLS identity of one site."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from fairveil.core.errors import UserError
from fairveil.tasks.federation.messages import MAX_SITE_COUNT, SiteName, compute_digest
from fairveil.tasks.multiparty.identity import TlsIdentity

VERSION = version("fairveil")
MAX_INVITATION_BYTES = 2**24
# A name or an IPv4 address, or an IPv6 address in brackets. gRPC reads other forms as schemes.
ADDRESS_PATTERN = r"^([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}$"


class StudyTerms(BaseModel, frozen=True, extra="forbid"):
    """What the host proposes to every site."""

    study: dict[str, Any]  # the keys of the study file
    sites: Annotated[tuple[SiteName, ...], Field(min_length=2, max_length=MAX_SITE_COUNT)]
    host_certificate: bytes

    @property
    def digest(self) -> bytes:
        return compute_digest(self.model_dump_json())


class Invitation(BaseModel, frozen=True, extra="forbid"):
    version: str = VERSION
    site: SiteName
    address: Annotated[str, Field(pattern=ADDRESS_PATTERN)]
    terms: StudyTerms
    identity: TlsIdentity

    @model_validator(mode="after")
    def _validate_site(self) -> Self:
        if self.terms.sites.count(self.site) != 1:
            raise ValueError("the site must occur once among the sites")
        return self


class _Versioned(BaseModel):
    version: str


def read_invitation(path: Path) -> Invitation:
    """Read the invitation at `path`.

    Raises:
        UserError: If the file is not an invitation, or is from another version of fairveil.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such file. Give the invitation that the host sent.")
    with path.open("rb") as file:
        content = file.read(MAX_INVITATION_BYTES)
    try:
        validate_version(_Versioned.model_validate_json(content).version, f"{path} is from")
        return Invitation.model_validate_json(content)
    except ValidationError:
        raise UserError(
            f"{path} is not an invitation, or is damaged. Give the NAME.invitation that "
            "`fairveil host` wrote for this site."
        ) from None


def validate_version(other: str, subject: str) -> None:
    """Refuse the version `other`, unless it is this one. `subject` starts the message."""
    if other != VERSION:
        raise UserError(
            f"{subject} fairveil {other!r:.40}, and not {VERSION!r}. The host and all sites need "
            "the same version."
        )
