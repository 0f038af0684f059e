import random
import signal
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from greenroom.rewards import math_reward, maths

WORKED = "She has 3 + 4 = <<3+4=7>>7 pens at $2 each, so $14 in all.\n#### 14"
TOWER = r"\boxed{9^{9^{9^{9}}}}"


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (WORKED, WORKED),
        ("#### 1,000", "1000"),
        ("#### 1000", "so 4 * 250\r\n#### 1,000\r\n"),
        ("#### $18.00", 18),
        ("#### 18 dollars", "18"),
        ("#### -3", -3.0),
        ("#### 1/2", "0.5"),
        ("#### 0", 0),
        (r"\boxed{0.00001}", 1e-5),
        (r"\boxed{25}", "025"),
        (r"\boxed{10{,}000}", "10000"),
        (r"$\boxed 9$", "9"),
        (r"\boxed{\$18}", "18"),
        (r"\boxed{18 \text{ dollars}}", "18"),
        (r"First \boxed{3}. No: \boxed{4}, as 2 + 2 shows", "4"),
        ("\\boxed{4}\n#### 3. Check\n#### Step 5", "4"),
        ("<think>3?</think><answer> 4 </answer>", "4"),
        (r"<answer>It is $\frac{1}{2}$</answer>", "0.5"),
        (r"<answer>\sqrt{8}</answer>", r"2\sqrt{2}"),
        ("The answer is 14.", WORKED),
        ("Answer: 14", "14"),
        ("words " * 1000 + "so it is 14", "14"),
        (" 14\n", "14"),
        ("14", "So the answer is 14."),
        (r"\boxed{\dfrac{2}{4}}", r"\frac{1}{2}"),
        (r"\boxed{0.5}", r"$\frac12$"),
        (r"\boxed{1 + 2x + x^2}", r"Expanding gives $\boxed{(x+1)^2}$, as wanted."),
        (r"\boxed{\{2, 1\}}", r"\{1, 2\}"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)"),
        (r"\boxed{[0, \infty)}", r"[0,\infty)"),
        (r"\boxed{90}", r"90^\circ"),
        (r"\boxed{x = 5}", "5"),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}"),
        (r"\boxed{\text{no real roots}}", r"\text{no real roots}"),
        (r"\boxed{\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} \frac{1}{2} \\ 2 \end{pmatrix}"),
        (r"\boxed{3}", ["2", "3"]),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_right_answer_gets_one_in_each_usual_form(response, answer):
    assert math_reward(response, answer) == 1.0


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("", "0"),
        ("no idea", "1"),
        (WORKED.replace("#### 14", "#### 15"), WORKED),
        ("#### 7", WORKED),
        ("#### 3", "-3"),
        ("#### 1,000", "1"),
        ("#### 1/2", "1"),
        ("#### 100000000000000000001", "100000000000000000000"),
        (r"\boxed{4} No: \boxed{3}", "4"),
        (r"\boxed{4} No: \boxed{3", "4"),
        (r"4, so \boxed{}", "4"),
        (r"\boxed{1, 2, 3, 4}", "4"),
        (r"\boxed{2}", r"2\sqrt{2}"),
        (r"\boxed{2}", r"2\pi"),
        (r"\boxed{(2, 1)}", "(1, 2)"),
        (r"\boxed{\text{Bob}}", r"\text{Evelyn}"),
        ("9" * 2000 + "14", "14"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_wrong_answer_gets_zero(response, answer):
    assert math_reward(response, answer) == 0.0


def test_fractions_are_equal_just_when_their_values_are():
    generator = random.Random(0)
    for _ in range(40):
        a, b, c, d = (generator.randint(1, 4) for _ in range(4))
        form = generator.choice([r"\boxed{\frac{%d}{%d}}", "#### %d/%d", "The answer is %d/%d."])
        assert math_reward(form % (a, b), rf"\frac{{{c}}}{{{d}}}") == (Fraction(a, b) == Fraction(c, d))


def test_any_response_gets_a_number():
    generator = random.Random(0)
    pieces = [r"\boxed{", "}", "{", "####", " ", "\n", "$", "<answer>", "</answer>", "1", ",", ".", "\\", "\0", "٣"]
    for _ in range(200):
        assert math_reward("".join(generator.choices(pieces, k=8)), "7") == 0.0


@pytest.mark.parametrize("answer", [None, "", " ", [], {"value": 1}])
def test_a_missing_answer_is_an_error_and_not_a_wrong_response(answer):
    with pytest.raises(ValueError, match="needs a number or an expression"):
        math_reward("1", answer)


def test_an_answer_past_the_limits_of_size_gets_zero():
    def nested(depth):
        return r"\boxed{" + "{" * (depth - 1) + "1" + "}" * depth

    assert math_reward(nested(3), "1") == 1.0
    assert math_reward(nested(maths.DEEPEST + 1), "1") == 0.0
    assert math_reward(r"\boxed{1." + "0" * maths.LONGEST + "}", "1") == 0.0


def test_an_expression_with_no_end_is_given_up_on_in_any_thread(monkeypatch):
    with ThreadPoolExecutor(2) as threads:
        with monkeypatch.context() as patch:
            patch.setattr(maths, "SECONDS", 0.2)
            assert math_reward(TOWER, "1") == 0.0
            assert threads.submit(math_reward, TOWER, "1").result() == 0.0
        assert list(threads.map(math_reward, [r"\boxed{\sqrt{4}}"] * 2, ["2", "3"])) == [1.0, 0.0]


def test_the_callers_alarm_is_left_running():
    signal.alarm(1000)
    try:
        math_reward(r"\boxed{\sqrt{4}}", "2")
    finally:
        assert signal.alarm(0) > 0


def test_python_in_a_response_is_not_run(tmp_path):
    code = f"open('{tmp_path / 'ran'}', 'w')"
    for response in (code, f"#### ({code})", rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}"):
        assert math_reward(response, "1") == 0.0
    assert not list(tmp_path.iterdir())
