from gemma_engine.system.recent import Recent


def test_what_was_used_longest_ago_makes_room_and_an_entry_counts_once():
    recent = Recent(10)
    for key in "abcc":
        recent.keep(key, key.upper(), 3)
    assert recent.get("a") == "A"
    recent.keep("d", "D", 4)
    assert list(map(recent.get, "abcd")) == ["A", None, "C", "D"]
