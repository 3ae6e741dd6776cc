"""`ckptflow run`, and the job files that it reads."""

import json

import pytest

from ckptflow import BadInputError
from ckptflow.cli.app import run
from ckptflow.pipeline.recipe.job_files import read_recipes
from support.environment import ROOT
from support.jobs import made, snapshot


def job_file(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "jobs.yaml").write_bytes(text.encode(encoding))
    return path


def test_a_version_1_job_file_opens_whole():
    recipes = read_recipes(ROOT / "tests" / "fixtures" / "stored" / "jobs-v1.yaml")
    assert [recipe.destination for recipe in recipes] == [
        *(
            f"s3://models/{name}/{end}"
            for name in ("small", "large")
            for end in ("hf-tp1", "megatron-tp1", "megatron-tp2")
        ),
        "/models/org/small-2-layers",
        "/models/org/small-0-2,31-layers",
    ]
    assert {recipe.dtype for recipe in recipes} == {"bf16"}
    assert (recipes[5].source, recipes[5].tp, recipes[7].max_shard_size) == ("hf://org/large@v2", 2, "1GB")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_list_is_a_job_file_however_it_was_saved(tmp_path, encoding):
    path = job_file(tmp_path, "- source: org/a\r\n  destination: é/tp{tp}\r\n  layers: 010\r\n", encoding)
    (recipe,) = read_recipes(path)
    assert (recipe.destination, recipe.tp, recipe.layers) == ("é/tp1", 1, 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no jobs"),
        ("jobs: []", "holds no jobs"),
        ("words", "must be a mapping"),
        ("default: {}", "unknown key default. Did you mean defaults?"),
        ("source: a", "Put it under defaults"),
        ("- {source: a, destination: b, layer: 2}", "job 1 has the unknown key layer. Did you mean layers?"),
        ("matrix: {models: [a]}", "Did you mean source?"),
        ("defaults: {trust-remote-code: true}", "setting of the machine"),
        ("- {source: a}", "destination is missing"),
        ("- {source: a, destination: b, tp: [1, 2]}", "put the list under matrix"),
        ("- {source: a, destination: {name}}", "in quotes"),
        ("- {source: a, destination: b, tp: 0}", "job 1: tp 0"),
        ("- {source: a, destination: 'b/{nam}'}", "Did you mean name?"),
        ("- {source: a, destination: 'b/{name.upper}'}", "unknown placeholder"),
        ("- {source: a, destination: 'b/{'}", "do not match"),
        ("- {source: a, destination: 'b/{dtype}'}", "needs {dtype}"),
        ("- {source: a, destination: b, matrix: {tp: 2}}", "must be a list"),
        ("- {source: a, destination: b, matrix: {tp: [1, 2]}}", "two different jobs would write to b"),
        ("- source: a\n  source: b", "line 2, is not valid YAML: it gives source twice"),
        ("- {source: a, destination: b, dry_run: true, dry-run: false}", "dry_run twice"),
        ("- !!python/name:os.getcwd", "not valid YAML"),
        ("format_version: '1'", "holds no jobs"),
        ("exclude: ['*.md']", "Patterns of files go under defaults"),
        ("- {source: a, destination: b, include: [*.sh]}", "starts with * in quotes"),
        ("format_version: 2", "format_version 2"),
    ],
)
def test_a_bad_job_file_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(BadInputError) as error:
        read_recipes(job_file(tmp_path, text))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("line", "option", "value"),
    [
        *((f"model_type: {word}", "model_type", word) for word in ("no", "on", "1:30", "2026-01-31", "1.2.3")),
        *((f"tp: {number}", "tp", 10) for number in ("010", "0o12", "0xA", "1_0", "1e1", "+10")),
        ("memory: 5e9", "memory", "5000000000"),
        ("stream: yes", "stream", True),
        ("dtype:", "dtype", None),
        ("include: [model-?.bin,\t'a\tb']", "include", ("model-?.bin", "a\tb")),
        ("<<: [&v3.1 {tp: 2}, &v3.1 {pp: 3}, *v3.1]", "pp", 3),
    ],
)
def test_a_job_file_is_yaml_1_2(tmp_path, line, option, value):
    (recipe,) = read_recipes(job_file(tmp_path, f"- source: a\n  destination: b\n  {line}"))
    assert getattr(recipe, option) == value


def test_a_job_file_may_declare_yaml_1_1(tmp_path):
    assert read_recipes(job_file(tmp_path, "%YAML 1.1\n---\n- {source: a, destination: b, tp: 010}"))[0].tp == 8


def test_a_matrix_downloads_its_source_once_and_one_failure_stops_nothing(hub, llama, tmp_path, out, capsys):
    hub.publish("org/model", llama)
    path = job_file(
        tmp_path,
        f"""
        defaults: {{source: org/model, destination: "{out}/{{name}}-{{to}}-{{tp}}"}}
        matrix: {{to: [megatron, megatron-ranks], tp: [1, 3, 2]}}
        """,
    )
    assert run(["run", str(path), "--direct", "--json"]) == 2
    jobs = json.loads(capsys.readouterr().out)["jobs"]
    assert [job["status"] for job in jobs] == ["done", "failed", "done"] * 2
    assert hub.bytes_served(".safetensors") == (llama / "model.safetensors").stat().st_size
    alone = made(llama, tmp_path / "alone", to="megatron-ranks", tp=2)
    assert snapshot(out / "model-megatron-ranks-2") == snapshot(alone)

    assert run(["run", str(path), "--direct"]) == 2
    table = capsys.readouterr().out
    assert (table.count("\nup to date "), jobs[1]["error"] in table) == (4, True)
    assert table.endswith("4 of 6 jobs succeeded.\n")


def test_run_takes_the_options_that_a_cause_names(llama, out, tmp_path, capsys):
    made(llama, out, layers=1)
    job = f"source: {llama}, destination: {out}, exclude: LICENSE, set: {{eos_token_id: 5, bos_token_id: 6}}"
    command = ["run", str(job_file(tmp_path, f"[{{{job}}}]")), "--direct"]
    assert (run(command), "Pass --overwrite" in capsys.readouterr().out) == (2, True)
    assert run([*command, "--overwrite", "--exclude", "NOTICE", "--set", "eos_token_id=7", "--dtype", "bfloat16"]) == 0
    recipe = json.loads((out / "ckptflow.json").read_text())["recipe"]
    assert (recipe["exclude"], recipe["set"]) == (["LICENSE", "NOTICE"], ["bos_token_id=6", "eos_token_id=7"])


def test_the_table_shows_warnings(llama, out, tmp_path, capsys):
    path = job_file(tmp_path, f"[{{source: {llama}, destination: {out}, exclude: none}}]")
    assert run(["run", str(path), "--direct"]) == 0
    _, row, warning, end = capsys.readouterr().out.splitlines()
    assert ("1 warning; " in row, end) == (True, "1 of 1 jobs succeeded, with 1 warning.")
    assert warning.startswith(f"Warning for {out}: --exclude none matches no")


def test_exclude_takes_both_patterns_of_files_and_combinations(tmp_path):
    text = """
        defaults: {source: a, exclude: "*.md", include: ["*.sh"]}
        matrix: {tp: [1, 2]}
        jobs:
          - {destination: "b{tp}", exclude: [{tp: 2}]}
          - {destination: "c{tp}", exclude: [{tp: 1}, "*.txt"]}
        """
    found = [(job.destination, job.include, job.exclude) for job in read_recipes(job_file(tmp_path, text))]
    assert found == [("b1", ("*.sh",), ("*.md",)), ("c2", ("*.sh",), ("*.txt",))]


def test_workers_are_refused_outside_a_deployed_job(llama, out, capsys):
    assert run(["convert", str(llama), str(out), "--workers", "2", "--direct"]) == 2
    assert "--submit" in capsys.readouterr().err
