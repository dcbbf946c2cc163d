"""The `DataSource` of a site: its own rows, as a part of all sites' rows."""

from dataclasses import dataclass, replace
from typing import Self

from fairveil.runner.config.study import Study
from fairveil.runner.execution.sources import TableSource
from fairveil.tasks.federation.messages import Roster
from fairveil.tasks.federation.site_table import SiteTable
from fairveil.tasks.methods import Method
from fairveil.tasks.splits.partition import Partition


@dataclass(frozen=True, eq=False, kw_only=True)
class SiteSource(TableSource):
    site_table: SiteTable
    roster: Roster

    @classmethod
    def create(cls, site_table: SiteTable, roster: Roster, study: Study) -> Self:
        """Align the site's table with the `roster`, and describe it as every other site does."""
        table, data = site_table.align(roster), study.configurations[0].data
        metadata = replace(
            table.metadata,
            name=f"the tables of {', '.join(roster.sites)}",
            parser_options=data.get_parser_options(),
            subject_columns=(),
            has_subjects=all(site.has_subjects for site in roster.sites.values()),
            sites=tuple(roster.sites),
            honest_site_count=study.file.federation.honest_sites,
        )
        return cls(data, replace(table, metadata=metadata), site_table=site_table, roster=roster)

    def partition(self, method: Method, seed: int) -> Partition:
        return self.site_table.partition(self.table, seed, self.roster)
