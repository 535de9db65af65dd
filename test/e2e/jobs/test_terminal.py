"""What a job prints stays text on the terminal of whoever reads its log."""

import json


def test_a_log_cannot_drive_the_terminal_or_reorder_its_text(cluster):
    cluster.start(servers=0)
    number = cluster.run("submit", "--", "echo", "é\u009b2J\tb\u202ec").stdout.strip()
    cluster.run("wait", number)
    assert "é?2J\tb?c" in cluster.run("logs", number).stdout
    for command in (["logs", number], ["status", number], ["jobs"]):
        assert not {"\u009b", "\u202e"} & set(cluster.run(*command).stdout)
        as_json = cluster.run(*command, "--json").stdout
        assert as_json.isascii()
        assert json.loads(as_json)
