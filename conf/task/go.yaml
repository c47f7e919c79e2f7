# The next move and the winner: cross-entropy of the policy, plus squared error of the value.
_target_: runner.tasks.go.PolicyAndValue
value_weight: 1.0
