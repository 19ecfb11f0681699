# A transformers causal language model or image classifier, timm's included. It needs the hf extra.
_target_: runner.models.hf.transformers_model
name: ???                 # its name on the Hub, or a directory that save_pretrained wrote
pretrained: true          # false takes only the architecture
head: by_name             # for a classifier: by_name matches its classes to the data's; or by_index, or new
revision: null            # a branch, tag or commit of the weights; null is the main branch
trust_remote_code: false  # true runs the code that comes with the model
config: {}                # changes to its config.json, as in +model.config.attn_pdrop=0
