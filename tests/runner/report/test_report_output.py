"""The command, and the files that it writes."""

import base64
import csv
import html
import io
import re
import subprocess
import sys

import matplotlib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.report.__main__ import main
from runner.report.compare import compare
from runner.report.curves import draw_curves
from runner.report.figures.canvas import create_panels, set_log_y_axis
from runner.report.figures.sensitivity import plot_sensitivities
from runner.report.formats import Number, Table
from runner.report.losses import loss_plot
from runner.report.runs import load_runs
from runner.report.styles import get_marker_style
from runner.runs import records
from tests.conftest import ROOT
from tests.synthetic_runs import write_grid, write_run

PNG = b"\x89PNG"
AWKWARD = r"_$\x$<b>&|%"


def write_page(root, *options):
    assert main([str(root), *options]) == 0
    return (root / "report" / "index.html").read_text(encoding="utf-8")


def draw_plot(plot):
    with create_panels([], plot.panel_count) as axes:
        plot.draw(*axes)
    return axes[0], [text.get_text() for text in axes[0].figure.legends[0].get_texts()]


@pytest.mark.slow
def test_complete_report(tmp_path):
    write_grid(tmp_path, ["sf_normuon", "adamw"], [0.01, 0.1], horizons=(100,))
    write_grid(tmp_path, ["foam"], [0.01, 0.1], decays=(0.0, 0.1), horizons=(100,))
    write_run(tmp_path / "<i>halted", status="stopped", stop=30)
    style_before = dict(matplotlib.rcParams.copy())
    page = write_page(tmp_path)
    assert dict(matplotlib.rcParams.copy()) == style_before

    figures = ["loss-steps", "loss-tokens", "loss-time", "sensitivity-lr", "sensitivity-weight_decay", "heat-foam"]
    figures = ["horizons-anytime", *(f"100steps-{n}" for n in [*figures, "damping", "refresh-rate", "refreshes-foam"])]
    figures += ["100steps-optimizer-metrics"]
    tables = ["100steps-results", "100steps-speed", "100steps-settings", "runs-diverged", "runs-left-out"]
    tables += [
        "100steps-differences",
        "unfinished1-progress",
        "horizons-anytime-losses",
        "horizons-anytime-steps-saved",
    ]
    figures += ["unfinished1-loss"]
    files = {f"{name}.{suffix}" for name in figures for suffix in ("png", "pdf")}
    files |= {f"{name}.{suffix}" for name in tables for suffix in ("csv", "md", "tex")}
    assert {path.name for path in (tmp_path / "report").iterdir()} == files | {"index.html", ".written"}
    assert set(re.findall(r'href="([^#"]+)"', page)) == files

    sources = [source.removeprefix("data:image/png;base64,") for source in re.findall(r'src="([^"]*)"', page)]
    assert [base64.b64decode(source)[:4] for source in sources] == [PNG] * len(figures)
    assert "15 finished, 1 diverged, 1 left out" in page
    assert "&lt;i&gt;halted" in page and "<i>" not in page
    pdf = (tmp_path / "report" / "horizons-anytime.pdf").read_bytes()
    assert b"/CIDFontType2" in pdf and b"/Type3" not in pdf


def test_a_new_report_clears_the_old_one_and_keeps_other_files(tmp_path):
    directory = write_run(tmp_path / "run", AWKWARD)
    assert html.escape(AWKWARD) in write_page(directory, "--max-figures", "1")
    assert len(list(directory.glob("report/*.pdf"))) == 1
    (directory / "report" / "mine.png").write_text("mine")
    assert "Not drawn without --max-figures 3" in write_page(directory, "--max-figures", "0")
    assert [path.name for path in directory.glob("report/*.p*")] == ["mine.png"]


@pytest.mark.slow
def test_damaged_factors_cost_only_their_map(tmp_path):
    (write_run(tmp_path / "run", "foam") / records.FACTORS).write_text('{"step": 1}\n')
    page = write_page(tmp_path)
    assert "factors.jsonl of run is damaged" in page
    assert page.count("<img") == 6


@pytest.mark.slow
def test_report_when_nothing_finished(tmp_path):
    for lr in (1, 2):
        write_run(tmp_path / f"lr{lr}", lr=lr, status="diverged", stop=0)
    write_run(tmp_path / "live", status="running", stop=40)
    assert "0 finished, 2 diverged, 1 left out" in write_page(tmp_path)


@pytest.mark.parametrize(
    ("directory", "options", "message"),
    [
        ("missing", [], "is not a directory"),
        ("empty", [], "no readable runs"),
        ("run", ["--baseline", "adam"], "choose from adamw"),
        ("run", ["--target", "nan"], "finite"),
    ],
)
def test_bad_input(tmp_path, capsys, directory, options, message):
    write_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    assert main([str(tmp_path / directory), *options]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("report"))


@pytest.mark.slow
def test_the_command_fails_with_one_line(tmp_path):
    command = [sys.executable, "-m", "runner.report", str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert result.stderr.endswith(f"error: {tmp_path} holds no readable runs\n") and "Traceback" not in result.stderr


def test_loss_figure_shows_the_means_and_is_not_flattened_by_a_straggler(tmp_path):
    for name, loss in {"adamw": 2.0, AWKWARD: 2.1, "sgd": 500.0}.items():
        write_run(tmp_path / str(loss), name, loss=loss)
    (comparison,), _ = compare(load_runs(tmp_path)[0])
    axes, labels = draw_plot(loss_plot("loss", comparison.best, "tokens"))
    assert labels == ["AdamW (1 seed)", f"{AWKWARD} (1 seed)", "SGD (1 seed, above the axis)"]
    assert axes.lines[0].get_xydata()[-1].tolist() == [100 * 8 * 64, 2.0]
    assert axes.lines[0].get_color() == get_marker_style("adamw")["color"]
    assert axes.get_ylim()[1] < 4


def test_sensitivity_flags_edges_blow_ups_and_divergence(tmp_path):
    for lr, loss in {0.001: 2.0, 0.01: 2.1, 0.1: 90.0}.items():
        write_run(tmp_path / str(lr), lr=lr, loss=loss)
    write_run(tmp_path / "diverged", lr=1.0, status="diverged", stop=10)
    (comparison,), _ = compare(load_runs(tmp_path)[0])
    _, labels = draw_plot(*plot_sensitivities(comparison))
    assert labels == ["AdamW", "above the axis", "diverged", "best is on the edge"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        {"optimizer": "sf_normuon"},
        {"optimizer": "shampoo", "stop": 10, "status": "stopped"},
        {"stop": 50, "status": "diverged"},
        {"stop": 0, "status": "diverged"},
    ],
)
def test_curves(tmp_path, run):
    directory = write_run(tmp_path / AWKWARD, **run)
    draw_curves(directory)
    assert (directory / records.CURVES).read_bytes().startswith(PNG)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level", [1e-7, 9.999999999999998e-08])
def test_a_flat_line_lies_inside_its_log_axis(level):
    with create_panels([]) as (axes,):
        axes.plot([level] * 3)
        set_log_y_axis(axes)
        low, high = axes.get_ylim()
    assert 1.1 * low < level < high / 1.1


def test_a_loss_figure_cuts_off_no_curve(tmp_path):
    write_run(tmp_path / "run", loss=lambda step: 2 + 400 / step**1.2)
    (comparison,), _ = compare(load_runs(tmp_path)[0])
    axes, _ = draw_plot(loss_plot("loss", comparison.best, "step"))
    (low, high), losses = axes.get_ylim(), axes.lines[0].get_ydata()
    assert low < min(losses) and 3 * min(losses) < max(losses) < high


def test_the_users_style_sets_the_size_and_the_fonts():
    user_style = {"figure.figsize": (3, 2), "font.size": 7, "font.family": "serif"}
    with matplotlib.rc_context(user_style), create_panels([]) as (axes,):
        label = axes.set_xlabel("step")
        assert axes.figure.get_size_inches().tolist() == pytest.approx([3, 2])
        assert (label.get_fontsize(), label.get_fontfamily()) == (7, ["serif"])


@pytest.mark.parametrize(
    ("values", "expected"), [((0.25, 0.004), ["0.2500", "0.0040"]), ((0.004, 1e-5), ["4.000e-03", "1.000e-05"])]
)
def test_a_column_has_one_number_format(values, expected):
    lines = Table("t", "T", "", [{"loss": Number(value)} for value in values]).markdown().splitlines()
    assert [line.strip("| ") for line in lines[2:4]] == expected


def test_names_stay_text():
    table = Table("t", "T", "caption", [{"run": "=1+1", "loss": Number(-1.23456, "{:.2f}", 0.5)}, {"run": AWKWARD}])
    assert table.to_csv().splitlines() == ["run,loss,loss ci95", "'=1+1,-1.23456,0.5", f"{AWKWARD},,"]
    assert r"=1+1 & -1.23 $\pm$ 0.50 \\" in table.to_latex()
    assert r"\_\$\textbackslash{}x\$$<$b$>$\&$|$\% & -- \\" in table.to_latex()
    assert r"| \_\$\\x\$\<b\>\&\|% | – |" in table.markdown()


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("a =+-@\t\n,\"'<>&|\\_$%{}", min_size=1, max_size=12))
def test_no_name_breaks_out_of_its_cell(name):
    table = Table("t", "T", "", [{"run": name, "n": 1}])
    _, (cell, _) = csv.reader(io.StringIO(table.to_csv()))
    assert cell in (name, f"'{name}") and not cell.lstrip().startswith(tuple("=+-@"))
    assert html.unescape(re.search(r"<td>([^<]*)</td>", table.to_html())[1]) == name
    assert re.sub(r"\\.", "", table.markdown().splitlines()[2]).count("|") == 3
    bare = re.sub(r"\\.", "", table.to_latex().splitlines()[5])
    assert bare.count("&") == 1 and not set(bare) & set("%_")
