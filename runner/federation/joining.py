"""Open what a site needs to take part in a study, and close it however the study ends."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fairveil.core.errors import UserError
from fairveil.runner.federation.client import HostClient
from fairveil.runner.federation.invitation import read_invitation
from fairveil.runner.federation.membership import Membership, SitePolicy
from fairveil.runner.federation.site_files import JOURNAL_FILE, LOG_FILE, write_sent_log
from fairveil.runner.federation.study import create_federated_study
from fairveil.runner.reporting.console import print_summary
from fairveil.runner.storage.directory import SITE_DIRECTORY, has_study, validate_output_directory
from fairveil.tasks.federation.journal import Journal
from fairveil.tasks.federation.site_table import TableSettings

if TYPE_CHECKING:
    from fairveil.runner.analysis.results import StudyResults


def join_study(
    path: Path, settings: TableSettings, policy: SitePolicy, directory: Path, console: Console
) -> StudyResults:
    """Take part in the study of the invitation at `path`, and print its summary.

    The same call resumes the study.

    Raises:
        UserError: If the site refuses the study, or the host refuses the site.
    """
    invitation, site_directory = read_invitation(path), directory / SITE_DIRECTORY
    try:
        study = create_federated_study(invitation.terms.study, len(invitation.terms.sites))
    except UserError as error:
        raise UserError(f"this site refuses the study in {path}: {error}") from None
    validate_output_directory(directory, overwrite=False)
    if has_study(directory) and not (site_directory / JOURNAL_FILE).exists():
        raise UserError(
            f"{directory} holds a study without {SITE_DIRECTORY}/. Choose another --out."
        )
    directory.mkdir(parents=True, exist_ok=True)
    site_directory.mkdir(mode=0o700, exist_ok=True)
    with closing(Journal(site_directory / JOURNAL_FILE)) as journal:
        membership = Membership(invitation, study, settings, policy, journal)
        try:
            with closing(HostClient(invitation, console.print)) as client:
                from fairveil.runner.federation.site import run_site  # slow to import

                results = run_site(membership, client, directory, console)
        finally:
            sent_bytes = write_sent_log(journal, site_directory)
    print_summary(results, console)
    console.print(f"Own:     {site_directory / 'results.csv'} (exact, so keep it at this site)")
    console.print(f"Sent:    {site_directory / LOG_FILE} ({sent_bytes / 1e6:.1f} MB)")
    return results
