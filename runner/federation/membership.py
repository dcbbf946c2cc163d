"""Join a study: validate it, ask the operator's approval, and agree with the sites on a roster."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from fairveil.core.errors import UserError
from fairveil.models.disclosure import DisclosurePolicy
from fairveil.models.fairness.bounds import resolve_bounds
from fairveil.models.goals import get_default_delta
from fairveil.models.privacy.federated import NoiseSharing, SiteAccountant
from fairveil.runner.config.study import Study
from fairveil.runner.federation.approval import describe_cost, describe_disclosure, describe_study
from fairveil.runner.federation.client import HostClient
from fairveil.runner.federation.invitation import VERSION, Invitation
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.masking import derive_public_key, generate_private_key
from fairveil.tasks.federation.messages import (
    Registration,
    Reply,
    Request,
    Roster,
    RosterReply,
    compute_digest,
)
from fairveil.tasks.federation.site_table import SiteTable, TableSettings
from fairveil.tasks.federation.table_ledger import TableIdentity, TableLedger

FINISH_TIMEOUT_SECONDS = 20  # how long a site tries to tell the host that it has finished


@dataclass(frozen=True)
class SitePolicy:
    """What a site's operator allows.

    Attributes:
        max_epsilon: The limit on the total ε of all federated studies of the table.
        trusted_site_count: How many sites, with this one, it trusts to add their noise.
        confirm: Asks a question, and raises `UserError` unless the operator agrees.
    """

    max_epsilon: float
    trusted_site_count: int
    confirm: Callable[[str], None]


class Membership:
    """One site's part in one study, from its table and its journal. Creating it sends nothing.

    Raises:
        UserError: If the table does not fit the study, the study would take it past its limit, or
            the journal belongs to another study or table.
    """

    def __init__(
        self,
        invitation: Invitation,
        study: Study,
        settings: TableSettings,
        policy: SitePolicy,
        journal: Journal,
    ) -> None:
        self.invitation, self.study, self.journal, self._policy = invitation, study, journal, policy
        data = study.configurations[0].data
        self.table = SiteTable.read(settings, data, DisclosurePolicy(study.privacy))
        self.private_key = journal.get_setting("private_key") or generate_private_key()
        public_key = derive_public_key(self.private_key)
        self.description, self._own_rows = self.table.describe(public_key)
        for configuration in study.configurations:
            resolve_bounds(configuration.method.fairness, self._own_rows.metadata.attributes)
        self._invitation_digest = compute_digest(invitation.terms.digest, invitation.site)
        self._validate_journal()

        honest_count = study.file.federation.honest_sites
        self.sharing = NoiseSharing(len(invitation.terms.sites), honest_count)
        self._trusted_count = min(honest_count, policy.trusted_site_count)
        self.accountant = SiteAccountant(
            get_default_delta(sum(self.description.row_counts)),
            self._trusted_count / honest_count,
            has_one_split=not study.file.resplit or study.file.repeats == 1,
        )
        goals = [trial.configuration.method.privacy for trial in study.trials]
        self._epsilon = self.accountant.forecast_epsilon(goals)
        self.ledger = TableLedger(
            public_key.hex(),
            study.file.name,
            TableIdentity.compute(settings.path, settings.parser_options),
            policy.max_epsilon,
            self.accountant.delta,
        )

    @cached_property
    def credentials(self) -> Request:
        return Request(version=VERSION, token=compute_digest("token", self.private_key))

    def join(
        self,
        client: HostClient,
        validate_roster: Callable[[Roster], object],
        log: Callable[[str], None],
    ) -> Roster:
        """Return the roster that all sites have approved, and charge the study to the ledger.

        `validate_roster` raises `UserError` if the site cannot run the study with these sites, and
        the site then withdraws. That must depend only on what the site has published.
        """
        if stored := self.journal.get_setting("roster"):
            roster = Roster.from_bytes(stored, str(self.journal.path))
        else:
            self._ask_for_approval(log)
            try:
                roster = self._agree_on_roster(client, validate_roster, log)
            except UserError:
                with suppress(UserError, TimeoutError):
                    client.call("withdraw", self.credentials, Reply, timeout=0)
                raise
        self.ledger.charge(self._epsilon)
        self.journal.set_setting("role", self._invitation_digest)
        self.journal.set_setting("table", self._table_digest)
        self.journal.set_setting("roster", roster.to_bytes())
        return roster

    def charge_total(self, epsilon: float) -> None:
        """Charge the total of the trials' releases. One above the forecast needs a new approval."""
        if not self.ledger.covers(epsilon):
            self.ledger.validate_cost(epsilon)
            self._policy.confirm(
                f"The trials' releases come to ε = {epsilon:.3g}, and the forecast was "
                f"{self._epsilon:.3g}. Continue?"
            )
            self.ledger.charge(epsilon)

    def leave(self, client: HostClient, log: Callable[[str], None]) -> None:
        """Tell the host that this site has every reply that it needs."""
        self.journal.commit()
        if not self.journal.get_setting("has_left"):
            try:
                client.call("finish", self.credentials, Reply, FINISH_TIMEOUT_SECONDS)
                self.journal.set_setting("has_left", b"1")
            except TimeoutError as error:
                log(f"This site is done, but {error}. If it still waits, run this command again.")

    @cached_property
    def _table_digest(self) -> bytes:
        return compute_digest(
            self._own_rows.compute_full_fingerprint(), self.description.to_bytes()
        )

    def _validate_journal(self) -> None:
        directory = self.journal.path.parent.parent
        if self.journal.get_setting("role") not in (None, self._invitation_digest):
            raise UserError(f"{directory} belongs to another invitation. Choose another --out.")
        if self.journal.get_setting("table") not in (None, self._table_digest):
            raise UserError(
                f"the study in {directory} began with another table, or read it with other "
                "options. Give those to resume it."
            )

    def _ask_for_approval(self, log: Callable[[str], None]) -> None:
        honest_count = self.sharing.honest_count
        for line in describe_study(self.invitation, self.study):
            log(line)
        self.ledger.validate_cost(self._epsilon)
        for line in (
            *describe_cost(self._epsilon, self.ledger, honest_count, self._trusted_count),
            *describe_disclosure(self.description, self._own_rows),
        ):
            log(line)
        self._policy.confirm("Take part in this study?")
        self.journal.set_setting("private_key", self.private_key)
        self.journal.add_description(self.description)

    def _agree_on_roster(
        self,
        client: HostClient,
        validate_roster: Callable[[Roster], object],
        log: Callable[[str], None],
    ) -> Roster:
        approved = None
        while True:
            request = Registration(
                **dict(self.credentials), description=self.description, approved_roster=approved
            )
            reply = client.call("register", request, RosterReply)
            roster = self._validate_own_entry(reply.roster)
            if roster.digest != approved:
                validate_roster(roster)
                counts = (f"{name} {sum(site.row_counts):,}" for name, site in roster.sites.items())
                log(f"Rows:    {', '.join(counts)}")
                log(f"The fingerprint of the study and its sites is {roster.fingerprint}.")
                if self._trusted_count > 1:  # a host could otherwise pose as the trusted sites
                    self._policy.confirm("Do the sites that you trust see the same fingerprint?")
                approved = roster.digest
            if reply.has_started:
                return roster

    def _validate_own_entry(self, roster: Roster | None) -> Roster:
        terms = self.invitation.terms
        if not (
            roster
            and (roster.study_digest, tuple(roster.sites)) == (terms.digest, terms.sites)
            and roster.sites[self.invitation.site] == self.description
        ):
            raise UserError("the host's roster differs from the invitation, or from what was sent.")
        return roster
