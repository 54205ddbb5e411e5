import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastda.errors import UserError
from fastda.sweep import spec
from fastda.sweep.runs import RunIndex
from tests.sweep.conftest import DEMO_TASK, TINY_SETTINGS

LAYERED_SWEEP = """
[settings]
lr = 0.1
lambda_d = 0.1
beta = 0.5
[grid]
lambda_ce = [1, 2]
[tasks]
a = { source = "digits", target = "digits_photo", lr = 0.2, lambda_d = 0.2 }
[methods]
source_only = {}
vada = { lr = 0.3, grid = { lambda_sv = [0, 1] } }
fixed = { method = "coda", lambda_ce = 3 }
refined = { refines = "vada" }
"""


def test_later_layers_override_and_undeclared_settings_are_ignored(write_sweep):
    source_only, vada, fixed, refined = spec.read_sweep(write_sweep(LAYERED_SWEEP)).cells
    assert (source_only.settings["lr"], source_only.points, "lambda_d" in source_only.settings) == (0.2, [{}], False)
    assert (vada.settings["lr"], vada.settings["lambda_d"], len(vada.points)) == (0.3, 0.2, 4)
    assert (fixed.settings["lambda_ce"], fixed.points) == (3, [{}])
    assert (refined.settings, refined.points, refined.refines) == ({"beta": 0.5}, [{}], vada)

    vada, refined = spec.read_sweep(
        write_sweep(LAYERED_SWEEP), overrides={"Lambda-CE": "7", "steps": "9"}, rows=["REF*"]
    ).cells
    assert (vada.settings["lambda_ce"], vada.points) == (7, [{"lambda_sv": 0}, {"lambda_sv": 1}])
    assert refined.settings == {"beta": 0.5, "steps": 9}


@pytest.mark.slow
def test_run_name_depends_only_on_result_affecting_settings(write_sweep, tmp_path):
    def get_run_names(text, **overrides):
        return {
            run.name for run in RunIndex(spec.read_sweep(write_sweep(text), overrides=overrides), tmp_path).list_runs()
        }

    assert len(get_run_names(LAYERED_SWEEP)) == 6
    assert get_run_names(LAYERED_SWEEP) == get_run_names(
        LAYERED_SWEEP.replace("fixed", "renamed"), device="cpu", data_root="elsewhere", graph="no"
    )
    assert get_run_names(LAYERED_SWEEP) == get_run_names(LAYERED_SWEEP, model="small", width="32", eval_every="7")
    assert not get_run_names(LAYERED_SWEEP, select="information") & get_run_names(
        LAYERED_SWEEP, select="information", eval_every="7"
    )
    assert get_run_names(LAYERED_SWEEP) < get_run_names(LAYERED_SWEEP.replace("[1, 2]", "[5, 1.0, 2]"))
    assert not get_run_names(LAYERED_SWEEP) & get_run_names(LAYERED_SWEEP, batch_size="3")


@given(st.integers(1, 30), st.integers(0, 10))
def test_larger_grid_sample_is_superset_of_smaller(count, extra_count):
    axes = {"a": [1, 2, 3], "b": [4, 5], "c": [6, 7, 8, 9]}
    smaller, larger = ({tuple(p.values()) for p in spec._sample_grid(axes, n)} for n in (count, count + extra_count))
    assert len(smaller) == min(count, 24) and smaller <= larger


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"steps = 3\n{DEMO_TASK}[methods.vada]", "Settings go under"),
        (f"choose = 'test_labels'\n{DEMO_TASK}[methods.vada]", "unknown choose"),
        (f"seeds = 3\n{DEMO_TASK}[methods.vada]", "seeds must be a list"),
        (f"extends = 'sweep.toml'\n{DEMO_TASK}", "extends itself"),
        (f"methods = ['vada']\n{DEMO_TASK}", "methods must be a table"),
        (DEMO_TASK, "at least one"),
        (f"{DEMO_TASK}[methods.vadda]", "did you mean 'vada'"),
        (f"{DEMO_TASK}[methods.dirt_t]", "refines a trained run"),
        (f"{DEMO_TASK}[methods.x]\nrefines = 'x'", "trained methods"),
        (f"{DEMO_TASK}[methods.vada]\n[methods.x]\nrefines = 'vada'\nwidth = 4", "width cannot change"),
        (f"{DEMO_TASK}[methods.vada]\n[grid]\nlamda_d = [1]", "did you mean 'lambda_d'"),
        (f"{DEMO_TASK}[methods.vada]\nnu = 1\n[methods.coda]", "vada has no setting 'nu'"),
        (f"{DEMO_TASK}[methods.vada]\n[grid]\nlr = [1, -1]", "vada on demo: lr must be above 0"),
        (f"{DEMO_TASK}[methods.vada]\n[grid]\nlr = []", "at least one item"),
        (f"{DEMO_TASK}[methods.vada]\n[methods.dada]\n[settings]\nlambda_d = 1", "different settings in vada and dada"),
        (f"{DEMO_TASK}[methods.dann]\n[methods.mdd]\n[grid]\ntrade_off = [1]", "different settings in dann and mdd"),
        (f"{DEMO_TASK}[methods.vada]\nminutes = 1", "steps, not minutes"),
        (f"{DEMO_TASK}[methods.vada]\nseed = 1", "given by seeds"),
        (f"{DEMO_TASK}[methods.vada]\npaper = [1, 2]", "order of the tasks"),
        (f"{DEMO_TASK}[methods.vada]\nskip = ['dmeo']", "did you mean 'demo'"),
        ("[tasks.a]\nsource = 'mnist'\n[methods.vada]", "needs a source and a target"),
        ("[tasks.a]\nsource = 1\ntarget = 'mnist'\n[methods.vada]", "source must be a string"),
    ],
)
def test_invalid_sweep_file_raises_specific_error(write_sweep, text, message):
    with pytest.raises(UserError, match=message):
        spec.read_sweep(write_sweep(text))


def test_ambiguous_setting_is_accepted_if_only_one_row_uses_it(write_sweep):
    file = write_sweep(f"{DEMO_TASK}[methods.vada]\n[methods.dada]\nlambda_d = 2\n[settings]\nlambda_d = 3")
    assert [cell.settings["lambda_d"] for cell in spec.read_sweep(file).cells] == [3, 2]
    assert spec.read_sweep(file, overrides={"lambda_d": 4}, rows=["dada"]).cells[0].settings["lambda_d"] == 4
    with pytest.raises(UserError, match="different settings in vada"):
        spec.read_sweep(file, overrides={"lambda_d": 4})


def test_extends_resolves_relative_to_sweep_file(write_sweep):
    write_sweep(
        f"{TINY_SETTINGS}{DEMO_TASK}[methods.vada]\n[small]\nseeds = [4]\nsettings = {{ steps = 1 }}", "base.toml"
    )
    sweep = spec.read_sweep(write_sweep("extends = 'base.toml'\nmethods.vada.lr = 0.5"), small=True)
    (cell,) = sweep.cells
    assert (sweep.seeds, cell.settings["steps"], cell.settings["width"], cell.settings["lr"]) == ([4], 1, 8, 0.5)
