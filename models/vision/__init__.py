"""Images, pretrained backbones, and the `finetune` method."""
