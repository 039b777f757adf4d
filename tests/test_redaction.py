import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS

from d4pg.errors import Refusal
from d4pg.files import from_json, to_json, write_json
from d4pg.policy.stored import StoredPolicy
from d4pg.redaction import expand_home, hide_homes, is_withheld, redact_arguments, redact_message, redact_settings
from d4pg.storage.opening import Opened, without_private_values

SECRET = "made0up1abc2def3"
HIDING_PLACES = [
    SECRET,
    f"opc.tcp://me:{SECRET}@plant:4840/a",
    f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----",
    ("me", SECRET),
    ["solver", "-p", SECRET],
    {"inner": [{"value": SECRET, "gain": 2}]},
    Path(f"/srv/{SECRET}/model.xml"),
]


@pytest.mark.parametrize("value", [*HIDING_PLACES, {f"me:{SECRET}@plant": 1}, SECRET.encode(), np.array([SECRET])])
@pytest.mark.parametrize("form", [dict, to_json])
def test_text_is_withheld_under_any_name_and_at_any_depth(value, form):
    public = redact_arguments(form({"harmless": value}), shared=["another"])
    assert SECRET not in repr(public) and redact_arguments(public) == public


@pytest.mark.parametrize("value", HIDING_PLACES)
def test_text_leaves_under_a_shared_name(value):
    public = redact_arguments(to_json({"model": value, "other": value}), shared=["model"])
    assert from_json(public["model"]) == value and is_withheld(public["other"])


def test_a_credential_leaves_only_if_it_is_itself_shared():
    arguments = {"plant": {"mode": "fast", "password": SECRET}, "obs_key": "state"}
    public = {"plant": {"mode": "fast", "password": "<withheld>"}, "obs_key": "state"}
    assert redact_arguments(arguments, shared=["plant", "obs_key"]) == public


@pytest.mark.parametrize(
    "name", ["pin", "PIN2", "simPin", "psk", "dbpass", "admin_pw2", "PGPASSWORD", "licence_number", "X-Api-Key", "otp"]
)
def test_a_number_is_withheld_under_a_credentials_name(name):
    for arguments in ({name: 4711}, {"a": {name: 4711.0}}, {name: np.array([4711])}, {"a": [f"--{name}", 4711]}):
        assert "4711" not in repr(redact_arguments(to_json(arguments)))


def test_other_numbers_and_flags_leave():
    arguments = {"max_tokens": 5, "low_pass": 0.5, "bypass": 1, "spin": 2, "use_auth": False, "token": None}
    arguments |= {"gains": (1, [2.0]), "matrix": np.eye(2), "tanks": {"tank 1": 3.5}, "model": object()}
    assert redact_arguments(to_json(arguments)) == to_json(arguments)
    assert redact_arguments({"pump": {"gain": 2, "make": "a"}}) == {"pump": {"gain": 2, "make": "<withheld>"}}


def test_settings_keep_all_but_the_simulators_text_and_the_clusters_address():
    settings = {"ALGO": "PPO", "SHARED_KWARGS": ["mode"], "ENV_KWARGS": {"mode": "fast", "server": SECRET}}
    settings |= {"EVAL_ENV_KWARGS": {"mode": "slow", "server": SECRET}, "RAY_ADDRESS": f"ray://me:{SECRET}@head"}
    assert redact_settings(settings) == settings | {
        "ENV_KWARGS": {"mode": "fast", "server": "<withheld>"},
        "EVAL_ENV_KWARGS": {"mode": "slow", "server": "<withheld>"},
        "RAY_ADDRESS": "<withheld>",
    }


@pytest.mark.parametrize("value", HIDING_PLACES)
@pytest.mark.parametrize("form", [dict, to_json])
def test_a_message_loses_any_word_of_a_withheld_argument(value, form):
    settings = form({"ENV_KWARGS": {"a": value, "mode": "fast"}, "SHARED_KWARGS": ["mode"]})
    assert redact_message(f"fast: {SECRET} was refused", [{}, settings]) == "fast: <withheld> was refused"


def test_a_message_loses_a_pin_an_address_and_a_named_credential():
    said = redact_message(f"4711 at tcp://me:{SECRET}@plant with token={SECRET} gain=2", {"ENV_KWARGS": {"pin": 4711}})
    assert said == "<withheld> at <withheld> with token=<withheld> gain=2"


def test_the_users_home_comes_back_and_anothers_does_not(monkeypatch):
    monkeypatch.setenv("HOME", "/srv/ada")
    paths = ["/srv/ada/plant.py:Plant", "--model=/srv/ada", "-I/srv/ada/a", "/srv/adam/a", "/mnt/srv/ada/a"]
    assert hide_homes(paths) == ["<home>/plant.py:Plant", "--model=<home>", "-I<home>/a", *paths[3:]]
    assert expand_home(hide_homes(paths)) == paths
    others = ["/home/bob/a", "/Users/bob/a", r"C:\Users\bob\a", "/mnt/c/Users/bob/a", "-I/home/bob/include"]
    assert hide_homes(others) == [path.replace("bob", "<withheld>") for path in others]
    assert hide_homes(r"C:\Users\Jane Doe\a") == r"C:\Users\<withheld>\a"


def test_a_policy_gets_its_arguments_back_only_from_a_run_that_agrees_with_it():
    model = str(Path.home() / "a.xml")
    private = to_json({"server": "plant", "url": f"tcp://me:{SECRET}@plant", "model": model, "gains": (1, 2)})
    write_json(Path("run/config.json"), {"ENV_KWARGS": private})
    stored = StoredPolicy.read(TESTS / "fixtures/format_2/D4PG_limited/policies/best.npz")

    def opened(arguments):
        dataclasses.replace(stored, env_kwargs=arguments).write(Path("run/policies/best.npz"))
        return Opened.of("run")

    for shared in (None, ["server", "model"]):
        public = without_private_values(dataclasses.replace(stored, env_kwargs=private), shared).env_kwargs
        assert opened(public).stored.env_kwargs == private
    as_released = private | {"url": "tcp://<withheld>@plant", "model": "<home>/a.xml"}
    assert opened(as_released).stored.env_kwargs == private
    for change in ({"server": "another"}, {"server": "another/<home>"}, {"gains": to_json((1, 3))}):
        with pytest.raises(Refusal, match="lacks the simulator's url"):
            opened(public | change).source(stored.env, {}, None)


def test_a_message_loses_a_key_that_it_quotes_with_escapes():
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----"
    assert SECRET not in redact_message(f"Cannot read {key!r}", {"ENV_KWARGS": {"pem": key}})
