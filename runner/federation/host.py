"""`fairveil host`: invite the sites, and add up their masked sums until the study ends."""

import fcntl
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import PRIVATE_MODE, write_atomic
from fairveil.runner.backends.transport import SERVER_NAME, Handler, start_server
from fairveil.runner.federation.client import SERVICE
from fairveil.runner.federation.coordinator import POLL_SECONDS, Coordinator
from fairveil.runner.federation.invitation import ADDRESS_PATTERN, Invitation, StudyTerms
from fairveil.runner.federation.study import create_federated_study
from fairveil.tasks.federation.messages import MAX_MESSAGE_BYTES, MAX_SITE_COUNT, SiteName
from fairveil.tasks.multiparty.identity import TlsIdentity, generate_identity

STATE_DIRECTORY = "host-state"


class HostSetup(BaseModel, frozen=True):
    """What the host generates once for a study."""

    terms: StudyTerms
    identity: TlsIdentity
    site_identities: dict[str, TlsIdentity]


def host_study(
    raw: dict[str, Any],
    sites: Sequence[str],
    addresses: tuple[str, str],
    directory: Path,
    log: Callable[[str], None],
) -> None:
    """Host the study with the keys `raw` until every site has finished. The same call resumes it.

    Args:
        raw: The keys of the study file.
        sites: The names of the sites.
        addresses: The address at which the sites reach this machine, and the one to listen on.
        directory: The directory for the invitations and the host's state.
        log: Receives the lines to print.

    Raises:
        UserError: If an argument is invalid, or the sites fall out of step.
    """
    _validate_arguments(sites, addresses)
    raw = to_jsonable_python(raw)
    trial_count = create_federated_study(raw, len(sites)).planned_trial_count
    with _lock_directory(state_directory := directory / STATE_DIRECTORY):
        setup = _load_or_create_setup(raw, tuple(sites), state_directory / "setup.json")
        coordinator = Coordinator(setup.terms, state_directory, log)
        with serve_sites(coordinator, setup, addresses[1], log):
            for site, identity in setup.site_identities.items():
                invitation = Invitation(
                    site=site, address=addresses[0], terms=setup.terms, identity=identity
                )
                content = invitation.model_dump_json(indent=1).encode()
                write_atomic(directory / f"{site}.invitation", content, mode=PRIVATE_MODE)
            log(f"Hosting {trial_count} trial(s) at {addresses[0]}. Ctrl-C pauses the study.")
            log(f"Send each site its own {directory / 'NAME.invitation'}, and no other party.")
            _wait_for_sites(coordinator, log)
    log(
        f"The study has ended, after {coordinator.round_count:,} rounds. Each site has the results."
    )


@contextmanager
def serve_sites(
    coordinator: Coordinator, setup: HostSetup, address: str, log: Callable[[str], None]
) -> Iterator[None]:
    """Serve `coordinator` at `address`, to the sites that were invited."""
    sites = {identity.certificate: site for site, identity in setup.site_identities.items()}
    methods = {
        method.__name__: _create_handler(method, sites, log)
        for method in (
            coordinator.register,
            coordinator.withdraw,
            coordinator.exchange,
            coordinator.finish,
        )
    }
    server = start_server(
        address,
        setup.identity,
        list(sites),
        methods,
        service=SERVICE,
        thread_count=2 * len(sites) + 2,  # a site's lost request may still be waiting
        max_request_bytes=MAX_MESSAGE_BYTES,
    )
    try:
        yield
    finally:
        server.stop(POLL_SECONDS).wait()


def _create_handler(
    method: Callable[[str, bytes], bytes], sites: Mapping[bytes, str], log: Callable[[str], None]
) -> Handler:
    def handle_request(message: bytes, context: grpc.ServicerContext) -> bytes:
        (certificate,) = context.auth_context()["x509_pem_cert"]
        try:
            if certificate not in sites:  # such as one that a site's key has signed
                raise UserError("this certificate does not belong to any invitation.")
            return method(sites[certificate], message)
        except UserError as error:
            log(f"Refused: {error}")
            return context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    return handle_request


def _wait_for_sites(coordinator: Coordinator, log: Callable[[str], None]) -> None:
    """Wait for the study's end. Log the awaited sites if no round ends within `POLL_SECONDS`."""
    round_count, last_line = coordinator.round_count, ""
    while awaited := coordinator.wait_for_end(POLL_SECONDS):
        line = f"Round {coordinator.round_count:,}: waiting for {', '.join(awaited)}."
        if round_count == coordinator.round_count and line != last_line:
            log(last_line := line)
        round_count = coordinator.round_count


def _validate_arguments(sites: Sequence[str], addresses: Sequence[str]) -> None:
    try:
        TypeAdapter(list[SiteName]).validate_python(sites)
    except ValidationError as error:
        raise UserError(
            f"--sites: {error.errors()[0]['input']!r:.60} is not a name of up to 40 letters, "
            "digits and hyphens."
        ) from None
    if not 2 <= len(sites) == len({site.casefold() for site in sites}) <= MAX_SITE_COUNT:
        raise UserError(f"--sites needs 2 to {MAX_SITE_COUNT} different names, as in north,south.")
    for address in addresses:
        if not (re.match(ADDRESS_PATTERN, address) and 0 < int(address.split(":")[-1]) < 2**16):
            raise UserError(f"{address!r} is not HOST:PORT, such as example.org:7443.")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (directory / ".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `fairveil host` is using {directory.parent}.") from None
        yield


def _load_or_create_setup(raw: dict[str, Any], sites: tuple[str, ...], path: Path) -> HostSetup:
    if not path.exists():
        identity = generate_identity(SERVER_NAME)
        setup = HostSetup(
            terms=StudyTerms(study=raw, sites=sites, host_certificate=identity.certificate),
            identity=identity,
            site_identities={site: generate_identity(f"site-{i}") for i, site in enumerate(sites)},
        )
        write_atomic(path, setup.model_dump_json().encode(), mode=PRIVATE_MODE)
    try:
        setup = HostSetup.model_validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(f"{path} is damaged. Restore it, or choose another --out.") from None
    if (setup.terms.study, setup.terms.sites) != (raw, sites):
        raise UserError(
            f"{path.parent.parent} holds the invitations to another study, or for other sites. "
            "Undo the change to resume it, or choose another --out."
        )
    return setup
