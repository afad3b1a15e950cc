"""The generated tasks, and the reader's own."""

import json
import re
from random import Random

import pytest
import torch
from tiny_architectures import tiny_tokenizer

from dyadlib.lab.circuit_prompts import Misaligned, Prompt, encoder, generate, own_task
from dyadlib.lab.tokens import train_tokenizer

ROWS = [(f"w2 w{n} w3", "w2 w60 w3", f"w{n}", "w61") for n in range(10, 16)]
HEADER = ("clean", "corrupted", "answer", "wrong")


def drawn(draw):
    rng = Random(0)
    return [draw(rng) for _ in range(50)]


@pytest.mark.parametrize("name", ["IOI", "IOI Long", "IOI New Names"])
def test_the_indirect_object_is_the_name_that_appears_once(tasks, name):
    orders = set()
    for prompt in drawn(tasks[name]):
        (right,), (wrong,) = prompt.right, prompt.wrong
        assert [prompt.clean.count(f"{x} ") for x in (right, wrong)] == [1, 2]
        in_twin = [prompt.corrupted.count(f"{x} ") for x in (right, wrong)]
        assert in_twin == ([0, 0] if name == "IOI New Names" else [2, 1])
        orders.add(prompt.clean.index(f"{right} ") < prompt.clean.index(f"{wrong} "))
    assert orders == {True, False}


def test_the_right_form_agrees_with_the_clean_subject_and_the_wrong_one_with_its_twin(tasks):
    def forms(text):
        subject = text.split()[1]
        if subject.endswith("s") and subject != "princess":
            return {" are", " were", " themselves"}
        is_female = re.search("girl|woman|queen|mother|sister|princess|lady|aunt", subject)
        return {" is", " was", " herself" if is_female else " himself"}

    for prompt in drawn(tasks["Subject-Verb"]) + drawn(tasks["Anaphor"]):
        assert prompt.right[0] in forms(prompt.clean) - forms(prompt.corrupted)
        assert prompt.wrong[0] in forms(prompt.corrupted) - forms(prompt.clean)


def test_later_years_and_the_next_argument_are_right(tasks):
    for prompt in drawn(tasks["Greater-Than"]):
        century, start = re.search(r"(\d\d)(\d\d) to \1$", prompt.clean).groups()
        assert prompt.corrupted.endswith(f"{century}01 to {century}")
        assert list(map(int, prompt.right)) == list(range(int(start) + 1, 100))
        assert list(map(int, prompt.wrong)) == list(range(int(start) + 1))
    for prompt in drawn(tasks["Docstring"]):
        arguments = re.search(r"self,(.*)\)", prompt.clean)[1].split(",")
        last = re.findall(r":param( \w+):", prompt.clean)[-1]
        assert prompt.right == (arguments[arguments.index(last) + 1],)
        assert sorted(prompt.right + prompt.wrong) == sorted(arguments)
        assert not re.search(rf"{prompt.right[0]}\b", prompt.corrupted)


def test_generation_is_seeded_and_passes_over_what_a_tokenizer_splits(tasks):
    tokenizer = train_tokenizer([prompt.clean for prompt in drawn(tasks["IOI"])[:40]], 2000)
    task = generate("IOI", tasks["IOI"], [encoder(tokenizer)], (5, 5, 0))
    assert task.source == generate("IOI", tasks["IOI"], [encoder(tokenizer)], (5, 5, 0)).source
    assert task.source != generate("IOI", tasks["IOI"], [encoder(tokenizer)], (5, 5, 1)).source
    assert len({prompt.clean for prompt in task.scored + task.ranking}) == 10
    for prompt in task.scored + task.ranking:
        clean, corrupted, right = tokenizer(
            [prompt.clean, prompt.corrupted, *prompt.right]
        ).input_ids
        assert len(clean) == len(corrupted) and len(right) == 1
    with pytest.raises(Misaligned, match=r"does not suit Greater-Than: .* tokens"):
        generate("Greater-Than", tasks["Greater-Than"], [encoder(tokenizer)], (5, 5, 0))


def test_the_three_metrics():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
    assert Prompt((), (), (2,), (0, 1)).metric(logits).exp() == pytest.approx(0.3 / 0.2)
    assert Prompt((), (), (2,), ()).metric(logits).exp() == pytest.approx(0.3 / 0.4)
    assert Prompt((), (), (2, 3), (0,), True).metric(logits) == pytest.approx(0.6)


def table(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def load(tmp_path, text, encoding="utf-8"):
    (file := tmp_path / "task.csv").write_text(text, encoding=encoding)
    return own_task(file, [encoder(tiny_tokenizer())], (48, 48, 0))


def test_a_file_gives_the_same_task_however_it_was_saved(tmp_path):
    task = load(tmp_path, table([HEADER, *ROWS]))
    assert (len(task.scored), len(task.ranking)) == (3, 3)
    assert set(task.scored + task.ranking) == {
        Prompt(clean, corrupted, (f" {right}",), (f" {wrong}",))
        for clean, corrupted, right, wrong in ROWS
    }
    heading = ("Clean prompt", "Corrupt", "Answer", "Wrong")
    untidy = "My task\n\n" + table([heading, *ROWS[::-1], ("",) * 4, ROWS[0]], " ; ")
    assert load(tmp_path, untidy, "utf-8-sig") == task
    lines = (json.dumps(dict(zip(HEADER, row, strict=True))) for row in ROWS)
    assert load(tmp_path, "\n".join(lines)) == task


def test_an_answer_may_join_the_last_word_and_need_no_rival(tmp_path):
    task = load(tmp_path, table([HEADER[:3], *((a, b, "##w5") for a, b, *_ in ROWS)]))
    assert (task.scored[0].right, task.scored[0].wrong) == (("w5",), ())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (("w2 w4", "w2 w4 w5", "w6", "w7"), "has 2 tokens, and its twin 3"),
        (("w2 w4", "w2 w4", "w6", "w7"), "differ in 0 tokens"),
        (("w2 w4", "w2 w5", "w6 w8", "w7"), "is 2 tokens"),
        (("w2 w4", "w2 w5", "zebra", "w7"), "not in the tokenizer's vocabulary"),
        (("w2 w4", "w2 w5", "w6", "w6"), "the same token"),
        (("w2 w4", "w2 w5", "w6", ""), "in every row, or in none"),
        (("w2 w4", "", "w6", "w7"), "corrupted cell is missing"),
        (("w2 " * 300, "w3 " * 300, "w6", "w7"), "the most is 256"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(tmp_path, row, cause):
    with pytest.raises(ValueError, match=f"line 8: .*{cause}") as error:
        load(tmp_path, table([HEADER, *ROWS, row]))
    assert not re.search(r"w\d |zebra", str(error.value).partition("line 8")[2])


def test_an_invisible_character_in_a_prompt_is_normalised(tmp_path):
    task = load(tmp_path, table([HEADER, *ROWS, ("w2\xa0w4", "w2 w5", "w6", "w7")]))
    assert "w2 w4" in [prompt.clean for prompt in task.scored + task.ranking]


def test_a_file_needs_a_header_and_some_rows(tmp_path):
    for rows, cause in (([], "is empty"), (ROWS, "no header"), ([HEADER, ROWS[0]], "at least 4")):
        with pytest.raises(ValueError, match=cause):
            load(tmp_path, table(rows))
