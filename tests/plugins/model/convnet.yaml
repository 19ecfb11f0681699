_target_: parts.ConvNet
regularised: true
