_target_: schedulefree.AdamWScheduleFree
lr: 0.01
