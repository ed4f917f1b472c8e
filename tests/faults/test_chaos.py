from tests.faults.chaos import Chaos


async def test_a_short_chaos_run(tmp_path):
    chaos = await Chaos(seed=1).run(3000, tmp_path)
    assert chaos.wrong == []
    assert chaos.counts["whole"] > 2700 and chaos.counts["resumed"]
