"""Which entry counts when sources list one URL twice."""

import pytest

from kvrouter.discovery.roster import Roster
from kvrouter.fleet.entry import Entry, Role

URL = "http://10.0.0.7:8000"
READY, TERMINATING = Entry(URL, Role.DECODE), Entry(URL, draining=True)


@pytest.mark.parametrize("entries", [(READY, TERMINATING), (TERMINATING, READY)])
@pytest.mark.parametrize("sources", [1, 2])
def test_the_ready_one_of_two_pods_at_an_address_wins(entries, sources):
    wanted = []
    roster = Roster(wanted.append)
    for source in range(sources):
        roster.list_from(str(source), entries[source::sources])
    assert wanted[-1] == {URL: READY}
