"""What a check report must hold if a backend of ours is right."""

IMMUTABLE = "its tensors cannot be updated in place"


def assert_all_judged_and_passed(results, ops, immutable=False):
    """Nothing was refused, and each case that has gradients had them judged."""
    rows = [row for row in results if not (immutable and row["message"] == IMMUTABLE)]
    assert {row["status"] for row in rows} == {"pass"}
    assert [row["case"] for row in rows if row["gradients"] == row["forward_only"]] == []
    assert {row["op"] for row in rows} >= set(ops)
