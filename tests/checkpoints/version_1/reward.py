def compute_score(solution_str):
    return sum(map(str.isalpha, solution_str))
