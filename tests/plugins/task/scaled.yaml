_target_: own_tasks.Scaled
factor: 2
