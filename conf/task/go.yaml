# Predicts the next move and the winner. The loss is the policy's cross-entropy plus the value's
# squared error.
_target_: runner.workloads.go.task.PolicyAndValue
value_weight: 1.0
