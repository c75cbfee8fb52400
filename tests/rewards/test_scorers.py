"""The shipped rewards, called as plain functions. Each case is a response, a reference and the right reward."""

import pytest

from rlcore.rewards.scorers import SCORERS, exact, gsm8k, math


def misjudged(scorer, cases):
    return [case for case in cases if scorer(*case[:2]) != case[2]]


def boxed(cases):
    return [(f"So \\boxed{{{text}}}.", reference, reward) for text, reference, reward in cases]


@pytest.mark.parametrize(("name", "form"), [("exact", "{}"), ("gsm8k", "#### {}"), ("math", "It is \\boxed{{{}}}")])
def test_only_the_answer_is_judged(name, form):
    right, wrong = form.format(7), form.format(5)
    cases = [
        (f"<think>Perhaps {wrong}. No.</think> {right}", 7, 1),
        (f"<think>Perhaps {right}. No.</think> {wrong}", 7, 0),
        (f"<think>{right}", 7, 0),
        (f"<think>{right}</think>", 7, 0),
        (f"{wrong}</think>\n\n{right}", 7, 1),
        (f"[THINK]{wrong}[/THINK]{right}", 7, 1),
        (f"<think>I close with </think> later. {right}", 7, 0),
        (f"<think>Remember: </think> ends this. {right}", 7, 0),
        (f"<think>I must not forget </think>. {right}", 7, 0),
        (f"<think>I close with </think> later. {wrong}</think>{right}", 7, 1),
        (f"<think> Perhaps {wrong} is wrong </think> {right}", 7, 1),
        (f'<think>I write "</think>" {right}', 7, 0),
    ]
    assert misjudged(SCORERS[name], cases) == []


@pytest.mark.parametrize("answer", ['"yes"', "'yes'", "`a`", '"(a)."', '"是"'])
def test_closing_tag_between_two_quotations_is_real(answer):
    assert exact(f"<think>so {answer}</think>{answer}", answer) == 1


def test_exact():
    cases = [
        ("no number", 1e-5, 0),
        ("0.00001", 1e-5, 1),
        ("1e-05", 1e-5, 1),
        ("1e99999999999999999999", 1, 0),
        ("b", ["a", "b"], 1),
        (" Paris\n", "Paris", 1),
        ("7.", "7", 0),
        ("7", 7.0, 1),
    ]
    assert misjudged(exact, cases) == []


def test_gsm8k():
    cases = [
        ("So\n#### 1,250.", "a\n#### 1250", 1),
        ("#### 1,250. That is the total.", 1250, 1),
        ("#### 18. That is the total", 18, 1),
        ("#### 18. That is the total.\nI hope that helps!", 18, 1),
        ("#### 1. That is the total.", 1, 1),
        ("#### 1. First we add", 1, 0),
        ("#### 1. Add\nSo.\n#### 2. Then halve\nThat gives", 2, 0),
        ("#### 3\nNo: #### $-4.50", "-4.5", 1),
        ("#### -$4.50", "-4.5", 1),
        ("#### **18** eggs", 18, 1),
        ("#### 18 dollars", 18, 1),
        ("#### 18\n- 3 are left", 18, 1),
        ("#### $1{,}250$", 1250, 1),
        ("#### 1\\,250", 1, 0),
        ("#### 0.00001", "1e-05", 1),
        ("#### 1e3", 1000, 1),
        ("#### 1e3", 1, 0),
        ("#### 2^3", 2, 0),
        ("#### 5 \\times 10^3", 5, 0),
        ("#### 3 + 4 = 7", 3, 0),
        ("It is 18", "#### 18", 0),
        ("#### 180", 18, 0),
        ("#### 18/5", 18, 0),
        ("#### 18/5", 1, 0),
        ("#### 4\n#### five", 4, 0),
        ("#### 3,5", 3, 0),
        ("#### 18k", 18000, 1),
        ("#### $1.8 million", 1800000, 1),
    ]
    right = ["€18", "£18.", "18 €", r"\boxed{18}", r"$\boxed{\$18}$", r"\(18\)", r"18 \text{ kg}", "18km", "18 or 18.0"]
    wrong = ["18k", "18M", "18 million", r"18\text{ thousand}", "18½", r"18\pi", "18 or 19", "18, 19", "18 to 20"]
    wrong += ["18 eggs (or maybe 19)", "**18** or **19**", r"\boxed{18} \boxed{19}", "18\nOr 19", r"\frac{18}{5}"]
    cases += [(f"#### {text}", 18, int(text in right)) for text in right + wrong]
    assert misjudged(gsm8k, cases) == []


def test_math_on_tiny_and_huge_numbers():
    cases = [
        ("0.5", r"\frac{1}{2}", 1),
        ("0.6", r"\frac{1}{2}", 0),
        ("0.333333", "1/3", 1),
        (r"\frac{1}{3}", "0.333333", 1),
        ("0.090909", "1/11", 1),
        ("0.33", "1/3", 0),
        ("0.3", 0.1 + 0.2, 1),
        ("7.0", 7, 1),
        (r"50\%", "0.5", 1),
        (r"50\%", "50", 1),
        (r"50\%", r"50\%", 1),
        (r"51\%", r"50\%", 0),
        ("0.0", 0, 1),
        ("0.0000004", "0.0000001", 0),
        ("0.00000010", "0.0000001", 1),
        ("0", "0.0000001", 0),
        ("0.0000001", "0", 0),
        ("-0.0000001", "0.0000001", 0),
        ("0.0000121", "0.0000124", 0),
        ("0.000000333333", r"\frac{1}{3000000}", 1),
        (r"\frac{1}{10000000}", "0.0000001", 1),
        ("10^{-21}", "10^{-20}", 0),
        ("2^{-99}", "2^{-100}", 0),
        ("4^{-50}", "2^{-100}", 1),
        ("e^{-50}", "e^{-60}", 0),
        ("(0.0000004, 2)", "(0.0000001, 2)", 0),
        ("x = 0.0000004", "x = 0.0000001", 0),
        ("x = 0.0000001", "0.0000001", 1),
        ("10^{-21} x", "10^{-20} x", 0),
        (r"\begin{pmatrix} 0.0000004 \\ 1 \end{pmatrix}", r"\begin{pmatrix} 0.0000001 \\ 1 \end{pmatrix}", 0),
        ("100000000000000000001", "100000000000000000000", 0),
        ("100000000000000000001", 1e20, 0),
        ("100000000000000000001", "100000000000000000000.0", 0),
        ("10^{30} + 1", "10^{30}", 0),
        ("2^{1000} + 1", "2^{1000}", 0),
        ("1267650600228229401496703205376", "2^{100}", 1),
        (r"\infty", r"\infty", 1),
    ]
    assert misjudged(math, boxed(cases)) == []


def test_math_on_scientific_notation():
    cases = [
        ("0.00001", "1e-05", 1),
        ("0.00001", 1e-5, 1),
        ("1e-5", "0.00001", 1),
        ("10^{-5}", "1E-05", 1),
        ("2e-05", "1e-05", 0),
        ("e - 5", "1e-05", 0),
        ("3e2", "2e3", 0),
        ("2000", "2e3", 1),
        ("0.002", "2e-3", 1),
        (r"1.5 \times 10^{-7}", "1.5e-7", 1),
        (r"6.626 \times 10^{-34}", "6.626e-34", 1),
        (r"6.627 \times 10^{-34}", r"6.626 \cdot 10^{-34}", 0),
        (r"66.26 \times 10^{-35}", r"6.626 \cdot 10^{-34}", 1),
        (r"6.02 \times 10^{23}", "6.02e+23", 1),
        ("602000000000000000000001", r"6.02 \times 10^{23}", 0),
        (r"6 / 2 \times 10^3", "3000", 1),
        (r"2^3 \times 10^2", "800", 1),
        (r"\frac{3 \times 10^{8}}{2}", "1.5e8", 1),
        ("2e-1", "-1 + 2e", 1),
        ("-1 + 2e", "2e-1", 1),
    ]
    unboxed = [("The answer is 1e-05", 1, 0), ("The answer is 1e-05.", 1e-5, 1), ("It is 1.5 x 10^-7", 1e-7, 0)]
    assert misjudged(math, boxed(cases) + unboxed) == []


def test_math_on_notations_that_are_not_arithmetic():
    cases = [
        ("2024-01-02", "2024-02-01", 0),
        (r"\text{2024-1-2}", "2024-01-02", 1),
        ("2024-01-02", "2021", 0),
        ("01/02/2024", "02/04/2024", 0),
        ("4-6", "3-5", 0),
        (r"3 - 5 \text{ days}", "3-5", 1),
        ("5 - 3", "2", 1),
        ("10:30", "5:15", 0),
        ("2:6", "1:3", 1),
        (r"3:00 \text{ PM}", r"3:00 \text{ AM}", 0),
        ("3:00", r"3:00 \text{ p.m.}", 1),
        ("101_2", "101_3", 0),
        ("101_{2}", "101_2", 1),
        ("101", "101_2", 1),
        ("A1_{16}", "1A_{16}", 0),
        (r"5\text{ million}", "5", 0),
        ("5", "5 million", 0),
        (r"5\text{ hundredths}", "0.05", 1),
        ("5 billion", "5 million", 0),
        (r"\$2.5 \text{ million dollars}", "2,500,000", 1),
        (r"\frac{1}{2}\text{ million}", "500000", 1),
        ("CO2", "OC2", 0),
        (r"\text{CO}_2", "CO2", 1),
        ("HO_2", "H_2O", 0),
        ("OH_2", r"\mathrm{H_2O}", 0),
        ("H2O", r"\mathrm{H_{2}O}", 1),
        ("2B", "B2", 0),
        ("R_2 R_1", "R_1 R_2", 1),
        ("да", "ад", 0),
    ]
    unboxed = [("It was on 2024-01-02.", "2024-01-02", 1), ("The answer is 5 million.", "5", 0)]
    assert misjudged(math, boxed(cases) + unboxed) == []


def test_math_takes_a_correction_and_no_hedge():
    cases = [
        (r"\boxed{3}, wait no, \boxed{4}", 4, 1),
        (r"\boxed{3}, wait no, \boxed{4}", 3, 0),
        (r"\boxed{3}, or rather \boxed{4}", 4, 1),
        (r"\boxed{3} or \boxed{4}", 4, 0),
        (r"\boxed{3}\boxed{4}", 4, 0),
        (r"\boxed{3}. But it could also be \boxed{4}", 4, 0),
        (r"\boxed{3}, no, maybe \boxed{4}", 4, 0),
        (r"\boxed{4}, or maybe 3.", 4, 0),
        (r"\boxed{4 \text{ or 3}}", 4, 0),
        ("The answer is 4 or 3.", 4, 0),
        ("The answer is 3 or 4.", 4, 0),
        (r"\boxed{0.5} or \boxed{\frac12}", "1/2", 1),
        (r"\boxed{3} or \boxed{4}", "3, 4", 1),
        (r"\boxed{3} and \boxed{4}", "3, 4", 1),
        (r"One is \boxed{3} or less. Hence the total of all of them is \boxed{4}", 4, 1),
        ("<answer>Ca(OH)_2</answer>", "Ca(OH)_2", 1),
        ("<answer>7</answer>", 7, 1),
        ("<answer>\n$\\frac{1}{2}$\n</answer>", 0.5, 1),
        ("It is 3. <answer>The total is 7.</answer>", 7, 1),
        (r"\boxed{7} <answer>3</answer>", 7, 0),
        ("<answer>New York</answer>", "New York", 1),
        ("<answer>3</answer><answer>7</answer>", 7, 0),
        ("<answer>3 or 7</answer>", 7, 0),
        ("The answer needs $2 and $3 more.\n#### 1,250", 1250, 1),
    ]
    assert misjudged(math, cases) == []


def test_math_on_words():
    cases = [
        ("no", "on", 0),
        ("on", "no", 0),
        ("on", r"\text{no}", 0),
        (r"n \cdot o", "on", 0),
        ("n^2 o^2", "noon", 0),
        ("seat", "east", 0),
        ("CBA", "ABC", 0),
        ("York New", "New York", 0),
        ("no, off", "on, off", 0),
        ("off, on", "on, off", 1),
        ("no", "x = on", 0),
        ("on", "on", 1),
        (r"\text{Paris}", "Paris", 1),
        ("paris", r"\text{Paris}", 1),
        (r"\text{New York}", "New York", 1),
        ("October 6", "October 5", 0),
        (r"\textbf{(C)}", "C", 1),
        ("5", r"5 \text{ cm}", 1),
        ("5", "5 apples", 1),
        ("2, 1", r"1 \text{ and } 2", 1),
        ("2, 1", "1 or 2", 1),
        ("y*x", "x*y", 1),
        ("yx", "xy", 1),
        ("ba", "ab", 1),
        ("hgm", "mgh", 1),
        (r"m \cdot a", "ma", 1),
        ("2ba", "2ab", 1),
        ("2", "2ab", 0),
        ("x + 2", "x + 2c", 0),
        ("c + a + b", "a + b + c", 1),
        ("4h", "4t", 0),
        ("5 m", "5", 1),
        ("5", r"5 \text{ m}", 1),
        ("5", r"5\text{m}", 1),
        ("north west", "north east", 0),
        ("North East", "north east", 1),
        ("b + xa", "ax + b", 1),
    ]
    assert misjudged(math, boxed(cases)) == []
