"""The public calls and classes, which `nsbox` exports, and named sandboxes."""
