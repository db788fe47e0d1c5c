# A libvirt guest, from a cloud image. It needs virt-install and virsh, and no provider.

variable "name" {
  type = string
}

variable "user_data" {
  type = string
}

variable "parameters" {
  type = object({
    image      = string
    uri        = optional(string, "qemu:///system")
    network    = optional(string, "default")
    cpus       = optional(number, 2)
    memory_mib = optional(number, 4096)
    disk_gib   = optional(number, 40)
  })
}

# OpenTofu skips the destroy step of a resource whose creation failed, so that step has a resource of its own.
resource "terraform_data" "claim" {
  input = { NAME = var.name, LIBVIRT_DEFAULT_URI = var.parameters.uri }

  provisioner "local-exec" {
    when        = destroy
    environment = self.input
    command     = <<-END
      set -e
      guests=$(virsh list --all --name)
      if echo "$guests" | grep -qxF "$NAME"; then
        virsh destroy "$NAME" || true
        virsh undefine --nvram --storage vda "$NAME"
      fi
    END
  }
}

resource "terraform_data" "guest" {
  provisioner "local-exec" {
    environment = merge(terraform_data.claim.output, {
      USER_DATA = var.user_data
      IMAGE     = var.parameters.image
      NETWORK   = var.parameters.network
    })
    command = <<-END
      set -e
      printf '%s' "$USER_DATA" >user-data
      virt-install --name "$NAME" --import --osinfo linux2020 --noautoconsole \
        --vcpus ${var.parameters.cpus} --memory ${var.parameters.memory_mib} --network "network=$NETWORK" \
        --disk "size=${var.parameters.disk_gib},bus=virtio,backing_store=$IMAGE" --cloud-init user-data=user-data,disable=on
    END
  }
}
