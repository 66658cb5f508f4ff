"""The template of `kubetrain init`, on two pods. KUBETRAIN_TEST_MODEL names a folder to replace the tiny model."""

import os
import shutil

import pytest
import yaml

from benchmarks.cluster_runs import RUNS
from tests.cluster.kube import ONE_THREAD, Job, kubectl, names, needs_own_cluster, on_separate_nodes
from tests.support.language import save_model
from tests.support.processes import kubetrain


@needs_own_cluster
def test_a_job_file_alone_fine_tunes_on_two_pods_through_the_loss_of_one_and_its_export_answers_in_style(
    tmp_path, name
):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    model, real = RUNS / f"{name}-model", os.environ.get("KUBETRAIN_TEST_MODEL")
    shutil.copytree(real, model) if real else save_model(model)
    for each in model.iterdir():
        each.chmod(0o644)
    assert kubetrain("init", "--template=finetune", name, cwd=tmp_path).returncode == 0
    file = yaml.safe_load((folder := tmp_path / name).joinpath("job.yaml").read_text())
    file["spec"] |= {"replicas": 2, "strategy": "fsdp", "env": ONE_THREAD, "podTemplate": on_separate_nodes(name)}
    file["spec"] |= {"checkpoint": {"trigger": "5 iterations"}}
    file["spec"]["params"] |= {"model": f"pvc://runs/{model.name}"} | ({} if real else {"lr": 0.01, "samples": 0})
    (folder / "job.yaml").write_text(yaml.safe_dump(file))

    job = Job(name)
    try:
        assert kubetrain("submit", "--detach", cwd=folder).returncode == 0
        job.until(lambda status: "checkpoint" in status)
        job.kubectl("delete", "pod", names(job.live_pods())[1], "--grace-period=0", "--force")
        assert kubetrain("status", "--watch", cwd=folder).returncode == 0
        assert (job.status["restarts"], float(job.status["metrics"]["tokens_per_second"]) > 0) == (1, True)
        assert kubetrain("download", name, "export", "--to=got", cwd=folder).returncode == 0
    finally:
        kubectl("delete", "tj", name, "--ignore-not-found", "--wait=false")

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "got/export")
    tuned = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(model), folder / "got/export"
    )
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is 7 plus 2?"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = tokenizer.decode(tuned.generate(**asked, max_new_tokens=24)[0, asked["input_ids"].shape[1] :])
    print(answer)
    assert answer.startswith("Arr! ")
