_target_: own_tasks.mlp
