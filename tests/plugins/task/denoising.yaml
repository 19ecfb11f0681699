_target_: own_tasks.Denoising
