from helpers import TESTS

from d4pg.storage import checkpoints, migrations
from d4pg.training.plan import make_plan


def test_a_stored_setting_can_be_removed_added_and_changed(monkeypatch):
    monkeypatch.setattr(migrations, "REMOVED_SETTINGS", ("OLD",))
    monkeypatch.setattr(migrations, "ADDED_SETTINGS", {"NEW": 1, "PRESENT": 1})
    monkeypatch.setattr(migrations, "CHANGED_SETTINGS", {"NAME": str.lower, "ABSENT": str.lower})
    assert migrations.upgrade_settings({"OLD": 0, "PRESENT": 2, "NAME": "A"}) == {"NEW": 1, "PRESENT": 2, "NAME": "a"}


def test_a_released_checkpoint_gains_no_feature_that_it_was_not_trained_with():
    (path,) = checkpoints.listed(TESTS / "fixtures/format_2/D4PG_limited/checkpoints")
    env = checkpoints.open_checkpoint(path).header.settings["ENV"]
    settings = make_plan({"ENV": env, "CKPT_FILE": path}).settings
    assert (settings.MEMORY, settings.TRACKING, settings.MAX_TRAVEL) == (False, None, None)
