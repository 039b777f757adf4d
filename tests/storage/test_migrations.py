from helpers import TESTS

from d4pg.storage import checkpoints, migrations
from d4pg.training.plan import make_plan


def test_a_stored_setting_can_be_removed_and_added(monkeypatch):
    monkeypatch.setattr(migrations, "REMOVED_SETTINGS", ("OLD",))
    monkeypatch.setattr(migrations, "ADDED_SETTINGS", {"NEW": 1, "PRESENT": 1})
    assert migrations.upgrade_settings({"OLD": 0, "PRESENT": 2}) == {"NEW": 1, "PRESENT": 2}


def test_a_released_checkpoint_gains_no_feature_that_it_was_not_trained_with():
    (path,) = checkpoints.listed(TESTS / "fixtures/format_2/D4PG_limited/checkpoints")
    env = checkpoints.open_checkpoint(path).header.settings["ENV"]
    settings = make_plan({"ENV": env, "CKPT_FILE": path}).settings
    assert (settings.MEMORY, settings.TRACKING, settings.MAX_TRAVEL) == (False, None, None)


def test_a_released_run_keeps_its_fitted_discount_and_its_price_of_travel_and_gains_no_clipping():
    for run, clipping in (("D4PG_memory", None), ("ACER_travel", 0.5)):
        (path,) = checkpoints.listed(TESTS / "fixtures/format_3" / run / "checkpoints")
        checkpoint = checkpoints.open_checkpoint(path)
        old, new = checkpoint.archive.header["learner"], checkpoint.header
        assert (new.settings["DISCOUNT_RATE"], new.settings["MAX_GRAD_NORM"]) == (old["discount"], clipping)
        assert new.callbacks["TravelPrice"] == old["travel_weight"]
